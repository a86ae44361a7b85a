"""A training job under judgement: orders the launches that a verdict needs, and makes none of them twice."""

import math
import random
import time
from dataclasses import replace
from functools import cached_property

import numpy as np
import psutil

from outpace.diagnose.diagnosis import Diagnosis, diagnose, phase_shares
from outpace.errors import UnobservableError
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.journal.records import Measurement, Options
from outpace.run.failure import LaunchFailed
from outpace.run.launch import Limits
from outpace.run.spawn import Mode
from outpace.units import parse_seconds
from outpace.verify import checks, precision, timing, tolerance
from outpace.verify.case import Case, Runs, Terms
from outpace.verify.evidence import Audit, Pair
from outpace.verify.verdict import Verdict
from outpace.workloads.context import Context
from outpace.workloads.seam import Confirmation, Screening
from outpace.workloads.training import audits
from outpace.workloads.training.pairs import Pairing
from outpace.workloads.training.plan import Plan


class Training:
    """Every method raises LaunchFailed when the baseline fails or the time runs out."""

    def __init__(
        self, context: Context, job: Job, baseline: Variant, options: Options, updates: int | None = None
    ) -> None:
        self._context = context
        self._run = context.run
        self._job = job
        self._baseline = baseline
        self._options = options
        self._updates = updates
        self._limits = Limits(parse_seconds(job.timeout), context.deadline)
        self._audits: dict[str, Audit] = {}
        self._slowest_start: dict[str, float] = {}

    @cached_property
    def plan(self) -> Plan:
        return self._run.once("plan", Plan, self._audit_baseline)

    def _audit_baseline(self) -> Plan:
        self._context.progress.doing("auditing the baseline")
        with self._context.spending("audit"):
            audit, plan = audits.audit_baseline(self._context.workspace, self._baseline, self._limits, self._updates)
        self._run.put("audit", audit, _key(self._baseline, Mode(audit=True)))
        return plan

    def _audit(self, variant: Variant, perturbation: float = 0.0, fixed_dropout: bool = False) -> Audit:
        plan, mode = self.plan, Mode(audit=True, perturbation=perturbation, fixed_dropout=fixed_dropout)

        def launch() -> Audit:
            whose = "the baseline" if variant is self._baseline else "the candidate"
            activity = "measuring the tolerances" if perturbation else f"auditing {whose}"
            self._context.progress.doing(activity + " without random masks" * fixed_dropout)
            with self._context.spending("audit") as cost:
                try:
                    return audits.audit(self._context.workspace, variant, self._limits, mode, plan)
                except LaunchFailed as failure:
                    if variant is self._baseline or failure.cause == "out_of_time":
                        raise
                    cost.failed = True
                    return Audit(failure=failure.summary)

        key = _key(variant, mode)
        if key not in self._audits:
            self._audits[key] = self._run.once("audit", Audit, launch, key)
        return self._audits[key]

    def _runs(self, variant: Variant, fixed_dropout: bool = False) -> Runs:
        baseline, candidate = (self._audit(side, 0.0, fixed_dropout) for side in (self._baseline, variant))
        return Runs(
            baseline,
            self._audit(self._baseline, precision.unit(baseline, candidate), fixed_dropout),
            candidate,
        )

    def _terms(self, candidate: Variant) -> Terms:
        names = {*candidate.files, *self._baseline.files}
        changed = sorted(n for n in names if candidate.files.get(n, 0) != self._baseline.files.get(n, 0))
        return Terms(
            allow=self._options.allow,
            memory_cap_bytes=self._options.memory_cap_bytes,
            waived=self._options.waived,
            changed_files=sorted(candidate.files),
            changed_locked_files=[name for name in changed if self._job.locked.holds(name)],
        )

    def _judge(self, candidate: Variant, pairs: list[Pair]) -> Verdict:
        case = Case(self._runs(candidate), self._terms(candidate), pairs=pairs)
        verdict = checks.judge(case)
        if verdict.result == "different" and checks.drew_other_masks(case):
            verdict = checks.judge(replace(case, fixed_dropout=self._runs(candidate, fixed_dropout=True)))
        return verdict

    def verify(self, candidate: Variant) -> Verdict:
        return self._judge(candidate, [])

    def examine(self) -> tuple[Diagnosis, Verdict]:
        """The baseline against itself: its profile, the machine's noise, and which checks can run on it."""
        runs = self._runs(self._baseline)
        self.require_repeatable()
        pair = self._run.once("pair", Pair, self._time_against_itself, "doctor")
        startup, window = pair.baseline.startup_seconds, sum(turn.seconds for turn in pair.baseline.turns)
        diagnosis = diagnose(
            runs.baseline,
            runs.perturbed,
            pair,
            self.plan.warmup,
            pair_seconds=2 * (startup + window),
            trial_seconds=(1.3 * startup + 1.4 * window) if pair.interleaved else startup + window,
        )
        terms = self._terms(self._baseline).model_copy(update={"memory_cap_bytes": None})
        return diagnosis, checks.judge(Case(runs, terms, pairs=[pair]))

    def imported_sources(self) -> list[str]:
        return list(self._audit(self._baseline).sources)

    def require_repeatable(self) -> None:
        runs = self._runs(self._baseline)
        verdict = checks.judge(Case(replace(runs, candidate=runs.perturbed), Terms()))
        for check in verdict.checks:
            if check.status == "fail" and check.name == "finite":
                raise UnobservableError(f"The baseline diverges: {check.detail}.", "Mend that first.")
            if check.status == "fail" and check.name in ("work", "data", "model", "updates"):
                raise UnobservableError(
                    f"The job does not repeat, so nothing can be checked against it. In a second run: {check.detail}.",
                    "Seed whatever draws from the clock or the operating system, such as `random.Random()`.",
                )

    def _time_against_itself(self) -> Pair:
        self._context.progress.doing("timing the baseline against itself")
        with self._context.spending("doctor"):
            return self._pair(Pairing(self._context.workspace, self._limits, self.plan), self._baseline, False)

    @cached_property
    def _interleaves(self) -> bool:
        """On an accelerator, freezing would force waits and hide overlap."""
        earlier, audit = self._run.get("pair", Pair, "doctor"), self._audit(self._baseline)
        assert audit.machine is not None
        fits = 3 * audit.peak_bytes * audit.machine.ranks < psutil.virtual_memory().available
        return audit.machine.device == "cpu" and fits and (earlier is None or earlier.interleaved)

    def _pair(self, pairing: Pairing, candidate: Variant, candidate_first: bool) -> Pair:
        if self._interleaves:
            try:
                return pairing.interleaved(self._baseline, candidate, candidate_first)
            except LaunchFailed as failure:
                if pairing.screening or failure.cause == "out_of_time":
                    raise
                self._interleaves = False  # two of them may not live at once: a fixed port, say
        return pairing.in_sequence(self._baseline, candidate, candidate_first)

    def screen(self, candidate: Variant, deadline: float) -> Screening:
        limits = replace(self._limits, deadline=deadline)
        pairing = Pairing(self._context.workspace, limits, self.plan, screening=True, start_together=True)
        with self._context.spending("trial"):
            if self._interleaves:
                pair = self._pair(pairing, candidate, random.random() < 0.5)
            else:
                earlier = self._run.require("pair", Pair, "doctor")
                pair = earlier.model_copy(update={"candidate": pairing.alone(candidate)})
        self._slowest_start[candidate.key] = pair.candidate.startup_seconds
        runs = self._runs(self._baseline)
        measure = runs.baseline.ranks[0], runs.perturbed.ranks[0], precision.unit(runs.baseline)
        departure = tolerance.first_sample_departure(pair.baseline.samples[0], pair.candidate.samples[0], *measure)
        looks_same = departure is None and self._options.allow != "bitwise"
        return Screening(timing.pair_speedup(pair), pair.candidate.peak_bytes, looks_same)

    def confirm(self, candidate: Variant) -> Confirmation:
        pairs: list[Pair] = []
        speedups: list[float] = []
        pair_seconds = 0.0
        while not timing.is_settled(speedups):
            needed = min(look for look in timing.LOOKS if look > len(pairs)) - len(pairs)
            if len(pairs) in timing.LOOKS and needed * pair_seconds > self._context.seconds_left:
                break
            started = time.monotonic()
            try:
                pairs.append(self._confirming_pair(candidate, pairs))
            except LaunchFailed as failure:
                if failure.cause != "out_of_time":
                    raise
                break
            pair_seconds = time.monotonic() - started
            speedups.append(timing.pair_speedup(pairs[-1]))
            self._context.progress.done(f"pair {len(pairs)}: {speedups[-1]:.3f}x")
            self._context.progress.expect(pair_seconds * max(1, needed - 1))
        measurement = self._measurement(candidate, pairs) if pairs else None
        settled = timing.is_settled(speedups)
        return Confirmation(self._judge(candidate, pairs), timing.interval(speedups), measurement, settled)

    def _confirming_pair(self, candidate: Variant, earlier: list[Pair]) -> Pair:
        # Random blocks of AB BA: launch order has an effect of its own, and drift cancels within a block.
        first = not earlier[-1].candidate_first if len(earlier) % 2 else random.random() < 0.5

        def launch() -> Pair:
            self._context.progress.doing(f"confirming with fresh pair {len(earlier) + 1}")
            with self._context.spending("confirmation"):
                # The first pair measures start-up, and the others save its time.
                pairing = Pairing(self._context.workspace, self._limits, self.plan, start_together=bool(earlier))
                return self._pair(pairing, candidate, first)

        return self._run.once("pair", Pair, launch, f"{candidate.key}/{len(earlier) + 1}")

    def _measurement(self, candidate: Variant, pairs: list[Pair]) -> Measurement:
        warmup, runs = self.plan.warmup, self._runs(candidate)
        sides = [[(pair, pair.baseline) for pair in pairs], [(pair, pair.candidate) for pair in pairs]]
        before, after = (float(np.exp(np.mean([np.log(timing.update_seconds(*s)) for s in side]))) for side in sides)
        alone = [[s for s in side if not s[0].started_together] for side in sides]
        starts = [float(np.median([timing.startup_seconds(*s, warmup) for s in side])) for side in alone]
        first = self._slowest_start.get(candidate.key, 0.0)
        first_start = first if first > 2 * starts[1] + warmup * (before + after) else None
        extra = max(0.0, (first_start or starts[1]) - starts[0])
        return Measurement(
            pair_speedups=[timing.pair_speedup(pair) for pair in pairs],
            window_updates=self.plan.window,
            interleaved=all(pair.interleaved for pair in pairs),
            update_seconds=(before, after),
            startup_seconds=(starts[0], starts[1]),
            first_startup_seconds=first_start,
            peak_bytes=(
                max(p.baseline.peak_bytes for p in pairs),
                max(p.candidate.peak_bytes for p in pairs),
            ),
            phase_shares=(phase_shares(runs.baseline, warmup), phase_shares(runs.candidate, warmup)),
            break_even_updates=math.ceil(extra / (before - after)) if after < before else None,
        )


def _key(variant: Variant, mode: Mode) -> str:
    return f"{variant.key}/{mode.perturbation:g}/{'fixed' if mode.fixed_dropout else 'real'}"
