"""Chooses directions and where they start: from the job's settings, the rewrites that fit, and any model."""

import contextlib
import re
from dataclasses import dataclass

from outpace.diagnose.profile import Profile, Scene
from outpace.job.patch import edited, patched
from outpace.job.spec import Choice
from outpace.job.variant import sha256
from outpace.journal.evolution import Direction, mean_of
from outpace.journal.records import Offer
from outpace.patches import directing, rewrites
from outpace.patches.models.model import Model, NoAnswer
from outpace.run.failure import LaunchFailed
from outpace.stages.authoring import author_for
from outpace.stages.evolve.state import State

_MOST_LISTED = 40


@dataclass
class Director:
    state: State
    model: Model | None
    refuted_earlier: list[Direction]
    """In this folder's earlier runs, on the same sources."""

    def next_directions(self) -> list[Direction]:
        """One for each lane. Those that were interrupted come first, and what costs no tokens before what does."""
        state, lanes = self.state, self.state.course.lanes
        found = [d for d in state.directions if d.status == "open" and not (state.silence and d.source == "model")]
        steered = self.model is not None and not state.silence and state.controls.notes != state.course.notes
        if not steered:
            found += self._built_in(lanes - len(found))
        if self.model and not state.silence and (steered or len(found) < lanes):
            found += self._from_the_model(self.model, max(1, lanes - len(found)))
        return found or (self._built_in(lanes) if steered else [])

    def _is_new(self, key: str) -> bool:
        return not any(direction.key == key for direction in (*self.state.directions, *self.refuted_earlier))

    def _built_in(self, most: int) -> list[Direction]:
        state, best = self.state, self.state.best
        menu = state.menu({})
        ideas = [{"key": "settings", "title": "The job's settings", "source": "settings"}] if menu.dimensions else []
        patches = [offer.patch for offer in state.offers if offer.patch.author == "rewrite" and menu.options.rewrites]
        covered = {dimension.key for dimension in menu.dimensions}
        for patch in sorted(patches, key=lambda patch: (patch.slow_start, -(patch.expected_gain or 1))):
            if not (menu.objection(patch) or {patch.mechanism, patch.group} & covered):
                ideas.append(
                    {
                        "key": f"{patch.name} {sha256(repr(patch.edits).encode())[:8]}",
                        "title": patch.title,
                        "source": "rewrite",
                        "name": patch.name,
                    }
                )
        fresh = [idea for idea in ideas if self._is_new(idea["key"])][: max(0, most)]
        start = {"start": best.choice, "start_speedups": best.speedups}
        return [
            state.new_direction(hypotheses=[idea.pop("name")] if "name" in idea else [], **idea, **start)
            for idea in fresh
        ]

    def _from_the_model(self, model: Model, most: int) -> list[Direction]:
        state = self.state
        state.course.notes = state.controls.notes
        state.context.run.put("course", state.course)
        state.context.progress.doing("asking the director")
        menu = state.menu(state.best.choice)
        if not menu.texts:
            return []
        author = author_for(state.context.run, menu, state.diagnosis, model, state.course.notes)
        try:
            ideas = directing.propose(author, patched(menu.texts, menu.patches), self._history(), most)
        except NoAnswer as silence:
            state.silence = str(silence)
            return []
        found = []
        for idea in ideas:
            if self._is_new(key := " ".join(re.findall(r"\w+", idea.title.lower()))):
                start, speedups = self._start(idea.start)
                fields = {
                    "title": idea.title,
                    "hypotheses": idea.hypotheses,
                    "start": start,
                    "start_speedups": speedups,
                }
                found.append(state.new_direction(key=key, source="model", **fields))
        return found

    def _start(self, named: str) -> tuple[Choice, list[float]]:
        state = self.state
        if named.startswith("original"):
            return {}, []
        number = int(found[0]) if (found := re.search(r"\d{1,9}", named)) else 0
        if (
            0 < number <= len(state.nodes)
            and (node := state.nodes[number - 1]).fate in ("gain", "small")
            and state.allows(node.choice)
        ):
            return node.choice, node.speedups
        return state.best.choice, state.best.speedups

    def _history(self) -> str:
        state = self.state
        lines = [f"refuted earlier: {direction.title}" for direction in self.refuted_earlier[-_MOST_LISTED:]]
        for direction in state.directions[-_MOST_LISTED:]:
            leader = state.leader_of(direction, "gain", "small")
            gain = leader and mean_of(leader.speedups) / mean_of(direction.start_speedups) - 1
            result = f"version {leader.number} gained {gain:.1%}" if leader else direction.status
            lines.append(f"{direction.title}: {result} {direction.remark}"[:300])
        return "\n".join(lines)

    def look_again(self) -> bool:
        """When gains dry up: a fresh profile of the best version, and the rewrites that fit it now."""
        state, choice = self.state, self.state.best.choice
        if choice == state.course.profiled:
            return False
        menu, run = state.menu(choice), state.context.run
        seen: tuple[Profile, Scene] | None = None
        with contextlib.suppress(LaunchFailed), state.hardware:
            seen = state.workload.profile(menu.variant(choice))
        if seen:
            texts = patched(menu.texts, menu.patches)
            for patch in rewrites.find(texts, seen[1]):
                patch = patch.rebased(menu.texts, menu.patches, edited(texts, patch.edits))
                patch.name = f"{patch.name}_{state.best.number}"
                if patch.edits and all(offer.patch.edits != patch.edits for offer in state.offers):
                    state.offers.append(Offer(patch=patch))
                    run.put("offer", state.offers[-1], patch.name)
            run.put("profile", seen[0], "latest")
            state.context.progress.done("gains dried up, so the best version was profiled afresh")
        state.course.profiled = choice
        run.put("course", state.course)
        return seen is not None
