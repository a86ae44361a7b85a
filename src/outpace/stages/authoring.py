"""The model's part in a search: priors first, then patches, each repaired a bounded number of times."""

import contextlib

from outpace import clock
from outpace.diagnose.diagnosis import Diagnosis
from outpace.diagnose.profile import Profile, Scene
from outpace.diagnose.recording import split
from outpace.errors import OutpaceError
from outpace.job.patch import Patch, Texts, patched
from outpace.journal.records import Expectations, Note, Offer, Outcome, label
from outpace.journal.store import Run
from outpace.patches import patterns
from outpace.patches.author import Author, Setback
from outpace.patches.models.model import Model, NoAnswer
from outpace.report import profile_text
from outpace.report.view import diagnosis_rows
from outpace.run.failure import LaunchFailed
from outpace.search.space import Point
from outpace.stages import submission
from outpace.stages.campaign import Campaign
from outpace.stages.menu import Menu

_REPAIRS = 2
_RESERVES = 2
"""A server on this machine may still be writing an abandoned answer, which slows the confirmation."""
_PRIORS_SHARE, _LESSON_SECONDS = 0.1, 60.0


def author_for(run: Run, menu: Menu, diagnosis: Diagnosis, model: Model, notes: list[str]) -> Author:
    profile, machine = run.get("profile", Profile, "latest") or run.get("profile", Profile), diagnosis.machine
    facts = [("Command", menu.job.command), ("Device", f"{machine.ranks} x {machine.device_name}")]
    facts += [("Versions", label(dict(machine.versions))), *diagnosis_rows(diagnosis)]
    return Author(
        model,
        menu.options.with_notes(notes),
        job="\n".join(f"{name}: {value}" for name, value in facts),
        profile=profile_text.plain(profile) if profile else "none",
        kinds=[finding.kind for finding in (*profile.findings, *profile.hot_spots)] if profile else [],
        work=menu.job,
    )


class Authoring:
    def __init__(self, campaign: Campaign, model: Model) -> None:
        self._campaign, self._context, self._model = campaign, campaign.context, model
        self._author = author_for(self._context.run, campaign.menu, campaign.diagnosis, model, [])

    def ask_for_priors(self) -> None:
        menu, run = self._campaign.menu, self._context.run
        changes: list[Point] = [{d.name: value} for d in menu.dimensions for value in d.values[1:] if value is not None]
        if changes and not run.keys("expectations"):
            self._context.progress.doing("asking the model what to expect")
            self._model.deadline = clock.now() + _PRIORS_SHARE * self._context.seconds_left
            described = [menu.changes(change)[0] for change in changes]
            gains = self._author.priors([c.title or f"{c.passed_as} from {c.before} to {c.after}" for c in described])
            run.put("expectations", Expectations(gains=[(changes[index], gain) for index, gain in gains.items()]))
            self._campaign.reopen()

    def write_patches(self) -> None:
        """Whatever goes wrong with the model costs a note, never the run."""
        campaign = self._campaign
        try:
            if not campaign.menu.options.model.patches:
                return
            if not campaign.menu.texts:
                raise NoAnswer("no file may be changed; see `editable` in outpace.yaml")
            submission.seal(self._context, campaign.workload)
            campaign.reopen()
            for offer in campaign.offers:
                if offer.status == "untried" and not campaign.menu.objection(offer.patch) and self._has_room():
                    self._judge(offer)
            while self._ideas_so_far() < campaign.menu.options.model.patches and self._has_room() and self._next_idea():
                pass
        except NoAnswer as silence:
            campaign.notes.append(f"The model wrote no more patches: {str(silence).rstrip('.')}.")
        except OutpaceError as error:
            campaign.notes.append(f"The model's patches were not run. {error.cause} {error.next_step}")
        except LaunchFailed as failure:
            campaign.notes.append(f"The model wrote no more patches: a run {failure.summary}.")

    def _ideas_so_far(self) -> int:
        return sum(offer.patch.author == "model" and not offer.repairs for offer in self._campaign.offers)

    def _has_room(self) -> bool:
        campaign = self._campaign
        self._model.deadline = self._context.deadline - _RESERVES * campaign.reserve(campaign.leader())
        in_time = clock.now() + 2 * campaign.diagnosis.trial_seconds < self._model.deadline
        return in_time and len(campaign.trials) < campaign.menu.options.trials

    def _next_idea(self) -> bool:
        """False when the model has none."""
        campaign, setback, earlier = self._campaign, None, None
        base = campaign.menu.patches_in(campaign.leader())
        for _ in range(1 + _REPAIRS):
            self._context.progress.doing(f"asking the model {'to repair its patch' if setback else 'for a patch'}")
            draft = self._author.draft(self._texts(base), self._tried(), setback)
            if draft is None:
                return setback is not None
            offer = submission.admit(self._context, campaign.menu, campaign.offers, draft, "model", [base])
            offer.repairs = earlier
            self._context.run.put("offer", offer, offer.patch.name)
            output = self._judge(offer) if offer.status == "untried" else ""
            if offer.status not in ("refused", "failed") or not self._has_room():
                break
            own = campaign.menu.diff(offer.patch) if draft.files else draft.text
            setback, earlier = Setback(own, f"{offer.detail}\n{output}"), offer.patch.name
        return offer.status != "untried"

    def _judge(self, offer: Offer) -> str:
        """What the job printed, if it crashed."""
        trial = submission.judge(self._campaign, offer, self._campaign.leader(), self._model.deadline, self._model)
        return trial.output if trial else ""

    def _texts(self, base: list[Patch]) -> Texts:
        """Those with most of the time first."""
        texts, scene = patched(self._campaign.menu.texts, base), self._context.run.get("scene", Scene) or Scene()
        weights = dict.fromkeys(texts, 0.0)
        for place in scene.active:
            if (name := split(place)[0]) in weights:
                weights[name] += 0.01 + scene.line_shares.get(place, 0.0)
        return {name: texts[name] for name in sorted(texts, key=lambda name: -weights[name])}

    def _tried(self) -> str:
        campaign = self._campaign
        lines = [f"{trial.label}: {trial.summary}"[:300] for trial in campaign.trials]
        return "\n".join(lines + [f"{o.patch.key} is: {o.patch.title}" for o in campaign.offers if o.patch.edits])


def keep_what_worked(run: Run, menu: Menu, outcome: Outcome, model: Model | None) -> None:
    """Each written patch that clearly gave part of a confirmed gain becomes a pattern. No code goes into one."""
    helped = {
        change.key
        for change in outcome.changes
        if (change.gain_low or 0) > 1 or len(outcome.changes) == 1 or run.keys("course")
    }
    for patch in menu.patches:
        if patch.author == "rewrite" or patch.key not in helped or run.get("lesson", Note, patch.name):
            continue
        learnt = []
        if model:
            model.deadline = clock.now() + _LESSON_SECONDS
            with contextlib.suppress(NoAnswer):
                learnt = list(patterns.distil(model, menu.diff(patch), "a verified patch", is_patch=True))[:1]
        profile = run.get("profile", Profile)
        for pattern in learnt or patterns.from_its_author(patch, profile.findings if profile else []):
            with contextlib.suppress(OutpaceError):
                patterns.store(pattern)
                run.put("lesson", Note(text=pattern.key), patch.name)
