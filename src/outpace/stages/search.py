"""Stage 3: try candidates, then confirm the best with runs that had no part in choosing it."""

import time
from dataclasses import dataclass, field

from outpace.diagnose.diagnosis import Diagnosis
from outpace.job import variant
from outpace.job.spec import Choice
from outpace.job.variant import Variant
from outpace.journal.records import Change, Options, Outcome, Setup, Trial
from outpace.run.failure import LaunchFailed
from outpace.search.findings import findings
from outpace.search.space import Point, Space
from outpace.search.strategy import WORTH_A_TRIAL, Search
from outpace.stages.knowledge import Knowledge, dimensions, planned_trials, point_of
from outpace.stages.session import require_unchanged
from outpace.stages.trials import Trials
from outpace.units import count, duration, size
from outpace.verify import timing
from outpace.verify.verdict import Verdict, within
from outpace.workloads.context import Context
from outpace.workloads.seam import Workload

_OF_THE_BASELINE_ALONE = ("completes", "finite", "clocks", "reproduces")
_MOST_FINALISTS = 4


def confirmation_seconds(diagnosis: Diagnosis, pairs: int = min(timing.LOOKS)) -> float:
    """The finalist's audit and its pairs, with some room to spare."""
    return 1.2 * (pairs + 0.7) * diagnosis.pair_seconds


def search(context: Context, workload: Workload, diagnosis: Diagnosis) -> Outcome:
    setup = context.run.require("setup", Setup)
    if found := dimensions(setup.job, setup.options):
        knowledge = Knowledge(context.run, setup, diagnosis, Space(found))
        strategy = Search(knowledge.problem(), setup.options.trials, least_gain=WORTH_A_TRIAL)
        outcome = _Search(context, workload, diagnosis, setup, knowledge, strategy).run()
    else:
        outcome = _no_gain(context, complete=True)
    outcome.machine = diagnosis.machine
    outcome.notes += _advice(setup, diagnosis)
    require_unchanged(context.workspace.project, setup)
    context.run.put("outcome", outcome)
    return outcome


def _still_allowed(outcome: Outcome, options: Options) -> bool:
    if not (outcome.level and outcome.measurement and within(outcome.level, options.allow)):
        return False
    return not options.memory_cap_bytes or outcome.measurement.peak_bytes[1] <= options.memory_cap_bytes


def _no_gain(context: Context, complete: bool) -> Outcome:
    verdict, job = context.run.require("verdict", Verdict, "baseline"), context.run.require("setup", Setup).job
    checks = [check for check in verdict.checks if check.name in _OF_THE_BASELINE_ALONE]
    return Outcome(result="same", checks=checks, command=job.launch.text(), complete=complete)


def _advice(setup: Setup, diagnosis: Diagnosis) -> list[str]:
    job, options = setup.job, setup.options
    notes = []
    if not dimensions(job, options):
        notes.append("The job has no setting that Outpace knows. Run `outpace init` and declare some in outpace.yaml.")
    if held := [n for n, s in job.settings.items() if s.level == "precision" and options.allow != "precision"]:
        notes.append(f"`--allow precision` would also try {', '.join(held)}, which may give more.")
    if options.memory_cap_bytes and diagnosis.peak_bytes > options.memory_cap_bytes:
        notes.append(f"The baseline itself is over the memory cap: its peak is {size(diagnosis.peak_bytes)}.")
    return notes


@dataclass
class _Search:
    context: Context
    workload: Workload
    diagnosis: Diagnosis
    setup: Setup
    knowledge: Knowledge
    strategy: Search
    trials: list[Trial] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    timed: list[Choice] = field(default_factory=list)
    """The finalists whose pairs were read in this sitting."""

    @property
    def _runner(self) -> Trials:
        return Trials(self.context, self.workload, self.setup.job, self.setup.options, self.knowledge.profile.on_cpu)

    def run(self) -> Outcome:
        self.trials = self.context.run.all("trial", Trial)
        self.strategy.tell({}, self.knowledge.baseline_result)
        for finished in self._in_the_space():
            self.strategy.tell(point_of(self.setup.job, finished), self.knowledge.result(finished))
        complete = self._try_candidates()
        outcome = self._or_the_earlier(self._confirm_the_best())
        outcome.complete &= complete
        winner = {c.name: c.after for c in outcome.changes if c.after is not None and self._is_searched(c.name)}
        outcome.findings = findings(self.strategy.beliefs, winner)
        for change in outcome.changes:
            if gain := next((effect for effect in outcome.findings.gains if effect.name == change.name), None):
                change.gain, change.gain_low, change.gain_high = gain.estimate, gain.low, gain.high
        outcome.notes += self.notes + self.knowledge.notes
        return outcome

    def _is_searched(self, name: str) -> bool:
        return any(dimension.name == name for dimension in self.strategy.beliefs.problem.space.dimensions)

    def _or_the_earlier(self, outcome: Outcome) -> Outcome:
        """A resume loses a confirmed gain only to a larger one, or to new evidence against it."""
        earlier = self.context.run.get("outcome", Outcome)
        if not (earlier and earlier.speedup and _still_allowed(earlier, self.setup.options)):
            return outcome
        settings = {change.name: change.after for change in earlier.changes}
        trials = [trial for trial in self._in_the_space() if trial.settings == settings]
        if not trials or trials[-1].fate != "ran" or settings in self.timed:
            return outcome
        if outcome.speedup and outcome.speedup.estimate > earlier.speedup.estimate:
            return outcome
        return earlier.model_copy(update={"notes": [], "complete": outcome.complete})

    def _in_the_space(self) -> list[Trial]:
        """A resume leaves out the settings that it no longer allows, and the refusals made under other terms."""
        return [
            trial
            for trial in self.trials
            if all(map(self._is_searched, point_of(self.setup.job, trial)))
            and (trial.fate not in ("wrong", "out_of_memory") or trial.terms == self.setup.options.terms)
        ]

    def _try_candidates(self) -> bool:
        """False if the time ran out first, or the machine failed."""
        job, options = self.setup.job, self.setup.options
        while len(self.trials) < options.trials and (proposal := self.strategy.ask()):
            reserve = self._reserve(next(iter(self._finalists()), {}))
            planned = max(1, planned_trials(job, options) - len(self.trials))
            self.context.progress.expect(planned * self.diagnosis.trial_seconds + reserve)
            if self._cannot_pay(reserve):
                break
            deadline = self.context.deadline - max(reserve, self._reserve(proposal.point))
            if self.strategy.seconds(proposal.point) > deadline - time.monotonic():
                deadline = self.context.deadline - reserve
                proposal = self.strategy.ask(deadline - time.monotonic())
            trial = self._runner.run(len(self.trials) + 1, proposal, self._lead(), deadline) if proposal else None
            if trial is None:
                self.notes.append("The time ran out with candidates untried. `--resume` goes on from here.")
                return False
            self.trials.append(trial)
            self._record(trial)
            if trial.fate == "machine_fault":
                self.notes.append(f"The search stopped, since the machine kept failing: a run {trial.detail}.")
                return False
        return True

    def _reserve(self, point: Point) -> float:
        """Once there is a gain to lose, enough pairs to show it through the noise."""
        pairs = timing.pairs_to_show(self._lead(), self.diagnosis.noise) if self._finalists() else min(timing.LOOKS)
        return confirmation_seconds(self.diagnosis, pairs) * (1.7 if self._starts_slowly(point) else 1)

    def _starts_slowly(self, point: Point) -> bool:
        return any(d.slow_start and d.name in point for d in self.strategy.beliefs.problem.space.dimensions)

    def _finalists(self) -> list[Point]:
        """The points that beat the baseline, as the model ranks them."""
        return [p for p in self.strategy.leaders() if p and (self._trial_of(p).speedup or 0) > 1 + timing.NO_CHANGE]

    def _lead(self) -> float:
        return max((self._trial_of(point).speedup or 0 for point in self._finalists()), default=1 + timing.NO_CHANGE)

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

    def _confirm_the_best(self) -> Outcome:
        """The next leader gets its turn only after a failure or too slow a start, never after a poor speedup.
        So the interval needs no correction for the choice.
        """
        too_slow: list[Point] = []
        for _ in range(_MOST_FINALISTS):
            left = (p for p in self._finalists() if p not in too_slow and not (too_slow and self._starts_slowly(p)))
            if (point := next(left, None)) is None:
                break
            trial = self._trial_of(point).model_copy()
            self.context.progress.expect(self._reserve(point))
            try:
                verdict = self.workload.verify_finalist(self._variant(point), self._reserve(point))
                if not self._runner.reject_unless_same(trial, verdict) and (outcome := self._confirm(point, trial)):
                    return outcome
            except LaunchFailed as failure:
                self._runner.attribute(trial, failure)
                if failure.cause == "out_of_time" or trial.fate == "machine_fault":
                    why = f"a run {failure.summary}. `--resume` tries again"
                    self.notes.append(f"The best candidate was not confirmed: {why}.")
                    return _no_gain(self.context, complete=False)
            if trial.fate == "ran":
                too_slow.append(point)
            else:
                self.trials[trial.number - 1] = trial
                self._record(trial)
        return _no_gain(self.context, complete=True)

    def _confirm(self, point: Point, trial: Trial) -> Outcome | None:
        candidate, project = self._variant(point), self.context.workspace.project
        confirmation = self.workload.confirm(candidate)
        speedup, measurement = confirmation.speedup, confirmation.measurement
        best = f"The best candidate ({trial.label})"
        if self._runner.reject_unless_same(trial, confirmation.verdict):
            return None
        if speedup is None or measurement is None:
            self.notes.append(f"{best} was not confirmed before the time ran out. `--resume` goes on from here.")
            return _no_gain(self.context, complete=False)
        self.timed.append(trial.settings)
        if speedup.speed != "faster":
            more = "" if confirmation.settled else " `--resume` adds more pairs."
            self.notes.append(
                f"{best} measured {speedup.low:.2f}x to {speedup.high:.2f}x, which is no sure gain.{more}"
            )
            return _no_gain(self.context, complete=confirmation.settled)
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

    def _changes(self, point: Point) -> list[Change]:
        settings = self.setup.job.settings
        return [
            Change(name=n, passed_as=settings[n].spelling, file=settings[n].file, before=settings[n].current, after=v)
            for n, v in self._choice(point).items()
        ]

    def _choice(self, point: Point) -> Choice:
        return self.setup.job.completed(point) or {}

    def _variant(self, point: Point) -> Variant:
        return variant.build(self.context.workspace.project, self.setup.job, self._choice(point))

    def _trial_of(self, point: Point) -> Trial:
        return next(trial for trial in reversed(self.trials) if trial.settings == self._choice(point))

    def _record(self, trial: Trial) -> None:
        self.context.run.put("trial", trial, str(trial.number))
        self.strategy.tell(point_of(self.setup.job, trial), self.knowledge.result(trial))
        self.knowledge.store(self._in_the_space())
        self.context.progress.done(f"trial {trial.number}: {trial.label}: {trial.summary}")
