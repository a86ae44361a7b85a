"""Stage 3: try candidates, then confirm the best with runs that had no part in choosing it."""

import time
from dataclasses import dataclass

from outpace.diagnose.diagnosis import Diagnosis
from outpace.job import variant
from outpace.job.spec import Choice, Job
from outpace.job.variant import Variant
from outpace.journal.records import Change, Options, Outcome, Setup, Trial
from outpace.run.failure import LaunchFailed
from outpace.search.greedy import Greedy
from outpace.search.strategy import Dimension, Point, Strategy
from outpace.stages.session import require_unchanged
from outpace.units import count, duration, size
from outpace.verify import timing
from outpace.verify.verdict import Verdict, within
from outpace.workloads.context import Context
from outpace.workloads.seam import Workload

_OF_THE_BASELINE_ALONE = ("completes", "finite", "clocks", "reproduces")


def dimensions(job: Job, options: Options) -> list[Dimension]:
    found = [
        Dimension(
            name,
            tuple(v for v in dict.fromkeys(setting.values) if v != setting.current and job.completed({name: v})),
            setting.slow_start,
        )
        for name, setting in job.settings.items()
        if setting.level == "rounding" or within(setting.level, options.allow)
    ]
    return [dimension for dimension in found if dimension.values]


def planned_trials(job: Job, options: Options) -> int:
    return min(options.trials, sum(len(dimension.values) for dimension in dimensions(job, options)))


def confirmation_seconds(diagnosis: Diagnosis) -> float:
    """The finalist's audit and the fewest pairs, with some room to spare."""
    return 1.25 * (min(timing.LOOKS) + 0.5) * diagnosis.pair_seconds


def search(context: Context, workload: Workload, diagnosis: Diagnosis) -> Outcome:
    setup = context.run.require("setup", Setup)
    least_gain = min(max(timing.NO_CHANGE, diagnosis.noise), 0.05)
    strategy = Greedy(dimensions(setup.job, setup.options), setup.options.trials, least_gain)
    state = _Search(context, workload, diagnosis, setup, strategy, context.run.all("trial", Trial), [])
    complete = state.try_candidates()
    outcome = state.confirm_the_best()
    earlier = context.run.get("outcome", Outcome)
    if earlier and not outcome.changes and not outcome.complete and _still_allowed(earlier, setup.options):
        outcome = earlier.model_copy(update={"notes": [], "complete": False})  # a resume loses no confirmed gain
    outcome.complete &= complete
    outcome.machine = diagnosis.machine
    outcome.notes += state.notes + state.advice()
    require_unchanged(context.workspace.project, setup)
    context.run.put("outcome", outcome)
    return outcome


def _still_allowed(outcome: Outcome, options: Options) -> bool:
    if not (outcome.level and outcome.measurement and within(outcome.level, options.allow)):
        return False
    return not options.memory_cap_bytes or outcome.measurement.peak_bytes[1] <= options.memory_cap_bytes


@dataclass
class _Search:
    context: Context
    workload: Workload
    diagnosis: Diagnosis
    setup: Setup
    strategy: Strategy
    trials: list[Trial]
    notes: list[str]

    def try_candidates(self) -> bool:
        """False if the time ran out first."""
        for finished in self.trials:
            self._tell(finished)
        planned, reserve = (planned_trials(self.setup.job, self.setup.options), confirmation_seconds(self.diagnosis))
        while len(self.trials) < planned and (point := self.strategy.ask()) is not None:
            self.context.progress.expect((planned - len(self.trials)) * self.diagnosis.trial_seconds + reserve)
            if self._cannot_pay(reserve):
                break
            trial = self._trial(point, self.context.deadline - self._reserve(point))
            if trial is None:
                untried = count(planned - len(self.trials), "candidate")
                self.notes.append(f"The time ran out with {untried} untried. `--resume` goes on from here.")
                return False
            self.trials.append(trial)
            self._record(trial)
            self._tell(trial)
        return True

    def _reserve(self, point: Point) -> float:
        slow = any(self.setup.job.settings[name].slow_start for name in point)
        return confirmation_seconds(self.diagnosis) * (1.4 if slow else 1)

    def _cannot_pay(self, reserve: float) -> bool:
        length = self.setup.options.run_length
        whole_run = (length or 0) * self.diagnosis.update_seconds
        spent = sum(trial.seconds for trial in self.trials) + self.diagnosis.trial_seconds + reserve
        if length and spent > whole_run / 2:
            self.notes.append(
                f"The search stopped: the whole run takes {duration(whole_run)}, so even twice the speed would "
                "not pay for more trials."
            )
            return True
        return False

    def _trial(self, point: Point, deadline: float) -> Trial | None:
        started = time.monotonic()
        if started + self.diagnosis.trial_seconds > deadline:
            return None
        trial = Trial(number=len(self.trials) + 1, settings=self._choice(point), status="no_gain")
        self.context.progress.doing(f"trial {trial.number}: {trial.label}")
        candidate, cap = self._variant(point), self.setup.options.memory_cap_bytes
        try:
            leader = next(iter(self.strategy.leaders()), {})
            lead = (self._trial_of(leader).speedup if leader else None) or 1.0
            screening = self.workload.screen(candidate, self._variant(leader), lead, deadline)
            trial.speedup, trial.peak_bytes = screening.speedup, screening.peak_bytes
            if cap and screening.peak_bytes > cap:
                trial.status, trial.detail = ("failed", f"its peak of {size(screening.peak_bytes)} is over the cap")
            elif self.strategy.would_lead(screening.speedup):
                trial.status = "kept"
                if not screening.looks_same:
                    _reject_unless_same(trial, self.workload.verify(candidate))
        except LaunchFailed as failure:
            if failure.cause == "out_of_time":
                return None
            trial.status, trial.detail = "failed", failure.summary
        trial.seconds = time.monotonic() - started
        return trial

    def confirm_the_best(self) -> Outcome:
        """The next leader gets its turn only after a failed check or too slow a start, never after a poor speedup.
        So the interval needs no correction for the choice.
        """
        try:
            for point in self.strategy.leaders():
                trial = self._trial_of(point)
                self.context.progress.expect(confirmation_seconds(self.diagnosis))
                verdict = self.workload.verify_finalist(self._variant(point), self._reserve(point))
                if not _reject_unless_same(trial, verdict) and (outcome := self._confirm(point, trial)):
                    return outcome
                self._record(trial)
        except LaunchFailed as failure:
            self.notes.append(f"The best candidate was not confirmed: a run {failure.summary}. `--resume` tries again.")
            return self._no_gain(complete=False)
        return self._no_gain(complete=True)

    def _confirm(self, point: Point, trial: Trial) -> Outcome | None:
        candidate, project = self._variant(point), self.context.workspace.project
        confirmation = self.workload.confirm(candidate)
        speedup, measurement = confirmation.speedup, confirmation.measurement
        best = f"The best candidate ({trial.label})"
        if _reject_unless_same(trial, confirmation.verdict):
            return None
        if speedup is None or measurement is None:
            self.notes.append(f"{best} was not confirmed before the time ran out. `--resume` goes on from here.")
            return self._no_gain(complete=False)
        if speedup.speed != "faster":
            more = "" if confirmation.settled else " `--resume` adds more pairs."
            self.notes.append(
                f"{best} measured {speedup.low:.2f}x to {speedup.high:.2f}x, which is no sure gain.{more}"
            )
            return self._no_gain(complete=confirmation.settled)
        length, break_even = self.setup.options.run_length, measurement.break_even_updates or 0
        if length and break_even > length:
            self.notes.append(f"{best} starts so slowly that it pays only after {count(break_even, 'update')}.")
            return None
        return Outcome(
            **dict(confirmation.verdict),
            speed=speedup.speed,
            speedup=speedup,
            changes=self._changes(point),
            command=candidate.command.text(),
            patch=variant.diff(project, self._variant({}), candidate),
            files={name: variant.sha256(content) for name, content in candidate.files.items()},
            measurement=measurement,
            complete=confirmation.settled,
        )

    def _no_gain(self, complete: bool) -> Outcome:
        verdict = self.context.run.require("verdict", Verdict, "baseline")
        checks = [check for check in verdict.checks if check.name in _OF_THE_BASELINE_ALONE]
        return Outcome(result="same", checks=checks, command=self.setup.job.launch.text(), complete=complete)

    def _changes(self, point: Point) -> list[Change]:
        gains: dict[str, float] = {}
        before: tuple[Point, float] = {}, 1.0
        leaders = self.strategy.leaders()
        for leader in reversed(leaders[leaders.index(point) :]):
            speedup = self._trial_of(leader).speedup or 1.0
            for name in [name for name, value in leader.items() if before[0].get(name) != value]:
                gains[name] = gains.get(name, 1.0) * speedup / before[1]
            before = leader, speedup
        settings = self.setup.job.settings
        return [
            Change(
                name=name,
                passed_as=settings[name].spelling,
                file=settings[name].file,
                before=settings[name].current,
                after=value,
                gain=gains.get(name),
            )
            for name, value in self._choice(point).items()
        ]

    def advice(self) -> list[str]:
        job, options = self.setup.job, self.setup.options
        notes = []
        if not dimensions(job, options):
            notes.append(
                "The job has no setting that Outpace knows. Run `outpace init` and declare some in outpace.yaml."
            )
        if held := [n for n, s in job.settings.items() if s.level == "precision" and options.allow != "precision"]:
            notes.append(f"`--allow precision` would also try {', '.join(held)}, which may give more.")
        if options.memory_cap_bytes and self.diagnosis.peak_bytes > options.memory_cap_bytes:
            notes.append(f"The baseline itself is over the memory cap: its peak is {size(self.diagnosis.peak_bytes)}.")
        return notes

    def _choice(self, point: Point) -> Choice:
        return self.setup.job.completed(point) or {}

    def _variant(self, point: Point) -> Variant:
        return variant.build(self.context.workspace.project, self.setup.job, self._choice(point))

    def _trial_of(self, point: Point) -> Trial:
        return next(trial for trial in self.trials if trial.settings == self._choice(point))

    def _tell(self, trial: Trial) -> None:
        point = {n: value for n, value in trial.settings.items() if not self.setup.job.settings[n].balances}
        self.strategy.tell(point, trial.speedup if trial.status in ("kept", "no_gain") else None)

    def _record(self, trial: Trial) -> None:
        self.context.run.put("trial", trial, str(trial.number))
        self.context.progress.done(f"trial {trial.number}: {trial.label}: {trial.summary}")


def _reject_unless_same(trial: Trial, verdict: Verdict) -> bool:
    if verdict.result != "same":
        trial.status, trial.detail = verdict.result, verdict.reason
    return verdict.result != "same"
