"""A training job under judgement: asks for the evidence that a verdict needs, and no more."""

import contextlib
from dataclasses import replace
from pathlib import Path

from outpace.diagnose.departure import first_departure
from outpace.diagnose.diagnosis import Diagnosis, diagnose
from outpace.diagnose.finding import Finding
from outpace.diagnose.profile import Microbenchmark, Profile, Scene, profile_of
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.journal.records import Options
from outpace.run.failure import LaunchFailed
from outpace.units import count
from outpace.verify import precision, timing, tolerance
from outpace.verify.case import RULES, Terms
from outpace.verify.evidence import Audit, Machine, Pair, Sample
from outpace.verify.verdict import Verdict
from outpace.workloads.context import Context, despite_lost_nodes
from outpace.workloads.pairing import unless_out_of_time, until_settled
from outpace.workloads.seam import Confirmation, Screening, Workload
from outpace.workloads.training import effects, measurement, touches
from outpace.workloads.training.collector import FREE, Collector
from outpace.workloads.training.dossier import Dossier, Judgement
from outpace.workloads.training.judge import Judge
from outpace.workloads.training.plan import FEWEST_UPDATES
from outpace.workloads.training.profiles import scene_of


class Training(Workload):
    def __init__(self, context: Context, job: Job, baseline: Variant, options: Options) -> None:
        super().__init__(context, job, baseline, options)
        self._collector = Collector(context, job, baseline, options.steps)
        self._archive = self._collector.archive
        self._judge = Judge(self._collector, context.run, baseline)
        self._slowest_start: dict[str, float] = {}
        self._samples: dict[str, list[Sample]] = {}
        self._verified_samples: list[list[Sample]] = []

    @property
    def baseline_audit(self) -> Audit:
        return self._archive.read(self._collector.audit(self._baseline), Audit)

    @property
    def machine(self) -> Machine:
        assert self.baseline_audit.machine is not None
        return self.baseline_audit.machine

    @property
    def sources(self) -> list[str]:
        return list(self.baseline_audit.sources)

    def examine(self) -> tuple[Diagnosis, Verdict]:
        perturbed = replace(FREE, perturbation=precision.unit(self.baseline_audit))
        self._collector.audit(self._baseline, perturbed, profile=True)
        real = self._judge.audits(self._baseline)
        runs = self._archive.runs(real)
        self._judge.require_repeatable(runs)
        terms = Terms(waived=self._options.waived)
        dossier = Dossier(terms=terms, real=real, pairs=[self._collector.pair_of_baselines()], rules=RULES)
        pair = self._archive.read(dossier.pairs[0], Pair)
        return diagnose(runs, pair, self._collector.plan.warmup), self._judge.recorded(dossier, "baseline")

    def screen(self, candidate: Variant, lead: float, deadline: float) -> Screening:
        pair = self._collector.screening_pair(candidate, lead, self._options.memory_cap_bytes, deadline)
        effects.require(candidate, pair)
        self._slowest_start[candidate.key] = pair.candidate.startup_seconds
        self._samples[candidate.key] = samples = pair.candidate.samples[0]
        runs = self._archive.runs(self._judge.audits(self._baseline))
        references = [pair.baseline.samples[0], *self._verified_samples]
        looks_same = any(tolerance.first_sample_departure(known, samples, runs) is None for known in references)
        looks_same &= self._options.allow != "bitwise"
        return Screening(timing.pair_speedup(pair), pair.candidate.peak_bytes, looks_same, pair.candidate.place)

    def verify(self, candidate: Variant) -> Verdict:
        terms = self._terms(candidate).model_copy(update={"touches_evaluation": False, "touches_checkpoints": False})
        verdict = self._judge.audited(candidate, terms).verdict
        if verdict.result == "same" and candidate.key in self._samples:
            self._verified_samples.append(self._samples[candidate.key])
        return verdict

    def verify_finalist(self, candidate: Variant, spare_seconds: float) -> Verdict:
        judgement = self._judge.audited(candidate, self._terms(candidate))
        dossier = judgement.dossier
        if judgement.verdict.result in ("different", "failed"):
            return judgement.verdict
        schedule = self.baseline_audit.ranks[0].schedule
        saves = any(batch.saves for batch in self.baseline_audit.all_batches())
        needed = dossier.terms.touches_evaluation or dossier.terms.touches_checkpoints
        # Four short launches cost well over half as much as the pairs that the time is kept for.
        fits = self._context.seconds_left > 1.6 * spare_seconds
        if (saves or schedule.get("evaluation") or schedule.get("saving")) and (needed or fits):
            deadline = self._context.deadline - (0 if needed else spare_seconds)
            with unless_out_of_time():
                mode = self._judge.rehearsal_mode(dossier)
                ours, theirs = (self._collector.rehearsal(v, mode, deadline) for v in (self._baseline, candidate))
                dossier.rehearsals = ours, theirs
        if self._job.tests:
            dossier.tests = self._collector.tests(candidate)
        return self._judge.verdict(dossier, candidate)

    def confirm(self, candidate: Variant) -> Confirmation:
        dossier = self._context.run.require("judgement", Judgement, candidate.key).dossier
        pairs: list[Pair] = []

        def next_pair() -> float:
            dossier.pairs.append(self._collector.confirming_pair(candidate, pairs))
            pairs.append(self._archive.read(dossier.pairs[-1], Pair))
            effects.require(candidate, pairs[-1])
            return timing.pair_speedup(pairs[-1])

        speedups = until_settled(self._context, next_pair)
        verdict, slowest = self._judge.verdict(dossier, candidate), self._slowest_start.get(candidate.key, 0.0)
        plan = self._collector.plan_for(candidate)
        measured = measurement.measure(self._archive.case(dossier), plan, slowest) if pairs else None
        return Confirmation(verdict, timing.interval(speedups), measured, timing.is_settled(speedups))

    def failure_when_sealed(self) -> str | None:
        return self._archive.read(self._collector.sealed_start(), Audit).failure

    def profile(self, subject: Variant, trace: Path | None = None) -> tuple[Profile, Scene]:
        audit = self._archive.read(self._collector.audit(subject), Audit)
        if audit.failure or audit.length < FEWEST_UPDATES:
            raise LaunchFailed("crashed", audit.failure or f"ended after {count(audit.length, 'update')}")
        with self._looking("profiling"):
            warmup = self._collector.plan_for(subject).warmup
            seen = despite_lost_nodes(lambda: self._collector.profiles.record(subject, audit, warmup, trace))
        return profile_of(seen), scene_of(seen, audit)

    def microbenchmark(self, subject: Variant, module: str) -> Microbenchmark:
        with self._looking(f"timing {module}"):
            return self._collector.profiles.microbenchmark(subject, module)

    def locate(self, candidate: Variant) -> Finding | None:
        judgement = self._context.run.require("judgement", Judgement, candidate.key)
        failed = {check.name: check.update for check in judgement.verdict.checks if check.status == "fail"}
        update = min(filter(None, [failed.get("loss"), failed.get("gradients")]), default=None)
        runs = self._archive.case(judgement.dossier).comparisons[-1]
        # Under other data, weights or random draws, the very first module would depart.
        if update is None or runs.fixed_random or failed.keys() & {"work", "data", "model", "optimizer"}:
            return None
        if runs.lifted or (runs.steered and update > 1):  # the trace is of the job as it runs by itself
            return None
        drift = tolerance.whole_drift(self._archive.runs(judgement.dossier.real))[update - 1]
        return self.first_departure(candidate, update, float(drift))

    def first_departure(self, candidate: Variant, update: int, drift: float = 0.0) -> Finding | None:
        with self._looking("finding the first module that departs"):
            ours, theirs = (self._collector.profiles.marks(side, update) for side in (self._baseline, candidate))
        return first_departure(
            ours, theirs, tolerance.FACTOR * max(drift * (update > 1), precision.unit(self.baseline_audit))
        )

    def _looking(self, activity: str) -> contextlib.AbstractContextManager[object]:
        self._context.progress.doing(activity)
        return self._context.spending("profile")

    def _terms(self, candidate: Variant) -> Terms:
        terms = super()._terms(candidate)
        text = touches.changed_text(self._context.workspace.project, self._baseline, candidate)
        outside = candidate.sealed and touches.OUTSIDE_TRAINING.search(text)
        terms.touches_evaluation = bool(touches.EVALUATION.search(text) or outside)
        terms.touches_checkpoints = bool(touches.CHECKPOINTS.search(text))
        return terms
