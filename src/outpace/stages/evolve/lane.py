"""One direction's inner loop: the selector picks a node and a hypothesis, and the executor makes the next candidate."""

import math
from dataclasses import dataclass

from outpace.job.patch import Patch, patched
from outpace.job.spec import Choice
from outpace.journal.evolution import Direction, Node, mean_of
from outpace.journal.records import label
from outpace.patches.author import Setback
from outpace.patches.models.model import Model, NoAnswer
from outpace.redaction import redact
from outpace.search.space import Space
from outpace.search.strategy import WORTH_A_TRIAL, Search
from outpace.stages import submission
from outpace.stages.authoring import author_for
from outpace.stages.evolve import evaluator, reviewer
from outpace.stages.evolve.state import State
from outpace.stages.knowledge import Knowledge

_MOST_SETTINGS_TRIALS = 12
_REPAIRABLE = ("refused", "failed", "different")


def joined(state: State, base: Choice, added: Choice) -> Choice:
    """`added` wins where two settings or two patches cannot both hold."""
    new = state.menu(added).patches
    displaced = {
        old.key for old in state.menu(base).patches if any(old is not patch and old.excludes(patch) for patch in new)
    }
    return {name: value for name, value in base.items() if name not in displaced} | added


@dataclass
class Lane:
    state: State
    direction: Direction
    model: Model | None

    def work(self) -> None:
        """It stays open if the run halts first."""
        state, direction = self.state, self.direction
        step = {"settings": self._next_setting, "rewrite": self._the_rewrite, "model": self._next_patch}[
            direction.source
        ]
        while evaluator.may_go_on(state) and (
            self._next_stored() or (state.allows(direction.start) and not state.halted and step())
        ):
            pass
        cut_short = direction.source == "model" and state.silence and not state.leader_of(direction, "gain", "small")
        if state.halted is None and not cut_short:
            self.conclude()

    def conclude(self) -> None:
        state, direction = self.state, self.direction
        gained, small = (state.leader_of(direction, fate) for fate in ("gain", "small"))
        measured = any(node.fate not in ("refused", "waiting") for node in state.nodes_of(direction))
        direction.status = "gained" if gained else "small" if small else "refuted" if measured else "done"
        direction.remark = (
            "" if gained or small else "; ".join(f"{n.title}: {n.fate}" for n in state.nodes_of(direction))[:300]
        )
        state.save(direction)

    def _node(self, parent: Node | None, added: Choice, **fields: str) -> Node:
        choice = joined(self.state, parent.choice if parent else self.direction.start, added)
        return Node.model_validate(
            {
                "number": 0,
                "direction": self.direction.number,
                "parent": parent and parent.number,
                "choice": choice,
                **fields,
            }
        )

    def _tried(self, node: Node) -> bool:
        """It is stored first, so that a kill costs no patch, and is judged as a copy, so that none counts half-way."""
        state = self.state
        if not node.number:
            node.fate = "untried"
            state.add(node)
        judged = node.model_copy(update={"fate": "no_gain", "detail": ""})
        against = state.nodes[node.parent - 1].speedups if node.parent else self.direction.start_speedups
        if evaluator.evaluate(state, judged, against) is None:
            return False
        reviewer.review(state, judged, self.model)
        state.settle(judged)
        return True

    def _next_stored(self) -> bool:
        for node in self.state.nodes_of(self.direction):
            approved = self.state.controls.decision(node.number) if node.fate == "waiting" else None
            if approved is False or (node.fate in ("untried", "waiting") and not self.state.allows(node.choice)):
                self.state.settle(node.model_copy(update={"fate": "void", "detail": "you ruled it out"}))
            elif approved or node.fate == "untried":
                return self._tried(node)
        return False

    def _the_rewrite(self) -> bool:
        if self.state.nodes_of(self.direction):
            return False
        (patch,) = self.state.menu({f"patch:{self.direction.hypotheses[0]}": True}).patches
        described = {"title": patch.title, "patch": patch.name, "diff": self.state.menu({}).diff(patch)}
        return self._tried(self._node(None, {patch.key: True}, **described))

    def _next_setting(self) -> bool:
        """The Bayesian search of `optimize`, over the settings alone."""
        state, menu, nodes = self.state, self.state.menu({}), self.state.nodes_of(self.direction)
        knowledge = Knowledge(state.context.run, menu, state.diagnosis, space := Space(menu.dimensions))
        search = Search(knowledge.problem(), _MOST_SETTINGS_TRIALS, least_gain=WORTH_A_TRIAL)
        search.tell({}, knowledge.baseline_result)
        trials = []
        for trial in (state.trials[node.trial - 1] for node in nodes if node.trial):
            own = {name: value for name, value in trial.settings.items() if name in menu.job.settings}
            speedup = trial.speedup and trial.speedup / mean_of(self.direction.start_speedups)
            trials.append(trial.model_copy(update={"settings": own, "speedup": speedup}))
            search.tell(menu.point_of(trials[-1]), knowledge.result(trials[-1]))
        if trials and space.dimensions:
            knowledge.store(trials)
        proposal = search.ask() if len(nodes) < _MOST_SETTINGS_TRIALS else None
        if proposal is None:
            return False
        return self._tried(
            self._node(None, menu.choice(proposal.point), title=label(proposal.point), hypothesis=proposal.reason)
        )

    def _selected(self, nodes: list[Node]) -> tuple[Node | None, str, Node | None]:
        """The node to build on, the hypothesis, and a failure to repair. Each is repaired once."""
        last = nodes[-1] if nodes else None
        if last and last.fate in _REPAIRABLE and sum(node.hypothesis == last.hypothesis for node in nodes) < 2:
            return self.state.nodes[last.parent - 1] if last.parent else None, last.hypothesis, last

        def promise(node: Node | None) -> float:
            """Its gain, and a bonus that shrinks with the children that it has had."""
            children = sum(other.parent == (node and node.number) for other in nodes)
            return math.log(
                mean_of(node.speedups if node else self.direction.start_speedups)
            ) + self.state.noise / math.sqrt(1 + children)

        parents: list[Node | None] = [
            None,
            *(node for node in nodes if node.fate in ("gain", "small") and self.state.allows(node.choice)),
        ]
        untried = [idea for idea in self.direction.hypotheses if all(node.hypothesis != idea for node in nodes)]
        return max(parents, key=promise), next(iter(untried), f"A further step, number {len(nodes) + 1}"), None

    def _next_patch(self) -> bool:
        state, nodes = self.state, self.state.nodes_of(self.direction)
        if self.model is None or state.silence or len(nodes) >= state.course.depth:
            return False
        parent, hypothesis, failed = self._selected(nodes)
        menu = state.menu(parent.choice if parent else self.direction.start)
        author = author_for(state.context.run, menu, state.diagnosis, self.model, state.controls.notes)
        author.direction = f"{self.direction.title}. Hypothesis: {hypothesis}"
        tried = "\n".join(f"{node.title}: {node.fate} {node.detail}"[:300] for node in nodes)
        try:
            draft = author.draft(
                patched(menu.texts, menu.patches), tried, Setback(failed.diff, failed.detail) if failed else None
            )
        except NoAnswer as silence:
            state.silence = str(silence)
            return False
        if draft is None:
            return False
        with state.lock:
            offer = submission.admit(state.context, menu, state.offers, draft, "model", [menu.patches])
            offer.status = "held" if offer.status == "untried" else offer.status
            state.context.run.put("offer", offer, offer.patch.name)
            state.offers.append(offer)
        return self._with_patch(offer.patch, offer.detail, parent, hypothesis, draft.text)

    def _with_patch(self, patch: Patch, refusal: str, parent: Node | None, hypothesis: str, reply: str) -> bool:
        state = self.state
        diff = redact(reply)[:4000] if refusal else state.menu({}).diff(patch)
        node = self._node(
            parent,
            {} if refusal else {patch.key: True},
            title=patch.title,
            hypothesis=hypothesis,
            patch=patch.name,
            diff=diff,
        )
        risk = None if refusal or not state.course.asks_approval else reviewer.risk_of(node.diff)
        if not (refusal or risk):
            return self._tried(node)
        node.fate, node.detail = "refused" if refusal else "waiting", refusal or risk or ""
        state.add(node)
        if risk:
            state.context.progress.done(f"{patch.title} waits, since {risk}: `outpace evolve --approve {node.number}`")
        return True
