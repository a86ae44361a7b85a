"""Makes the audits and timed runs of an inference script, and keeps them in the journal."""

from dataclasses import replace
from functools import cached_property

from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.journal import tables
from outpace.journal.tables import Table
from outpace.run.failures.failure import LaunchFailed
from outpace.run.launch import Limits
from outpace.units import parse_seconds
from outpace.verify.evidence import Record
from outpace.verify.inference import bounds
from outpace.verify.inference.case import Comparisons
from outpace.verify.inference.evidence import Script
from outpace.verify.verdict import within
from outpace.workloads.context import Context
from outpace.workloads.inference import launching, slicing
from outpace.workloads.inference.plan import Coverage, Plan, Slice

_LAUNCHES = 36
"""A slice's work takes this share of the budget: a search makes about 24 launches."""
_LEAST_SECONDS = 10.0
_MOST_SECONDS = 120.0


class _Sliced(Record):
    slice: Slice
    audit: Script


_SLICED = Table("slice", _Sliced)
_SCRIPTS = Table("script", Script)


class Runs:
    def __init__(
        self, context: Context, job: Job, baseline: Variant, part: Slice | None = None
    ) -> None:
        """`part` is a further slice to run. Without it, the slice that is timed is chosen."""
        self._part = part
        self._prefix = f"{part.how}/" if part else ""
        self._context = context
        self._job = job
        self._baseline = baseline
        self._stored: dict[str, Script] = {}

    @property
    def _limits(self) -> Limits:
        context = self._context
        timeout = parse_seconds(self._job.timeout)
        return Limits(timeout, context.launch_deadline, context.workspace.closing)

    @cached_property
    def _sliced(self) -> _Sliced:
        context = self._context

        def audit(part: Slice, seconds: float | None, stops_inside_a_call: bool) -> Script:
            plan = Plan(audit=True, most_seconds=seconds, stops_inside_a_call=stops_inside_a_call)
            place = context.places.current
            ended = launching.run_once(place, self._baseline, self._limits, plan, part, [])
            if ended.trains or not part.described:
                ended.require_inference()
            return ended.script

        def data_files(opened: list[str]) -> Slice:
            return launching.data_files(
                context.places.current, self._baseline, self._limits, opened
            )

        def choose() -> _Sliced:
            if self._part:
                return _Sliced(slice=self._part, audit=audit(self._part, None, False))
            seconds = min(max(context.seconds_left / _LAUNCHES, _LEAST_SECONDS), _MOST_SECONDS)
            part, script = slicing.choose(audit, data_files, seconds)
            if part.described:
                context.progress.done(f"the job is long, so {part.described}")
            return _Sliced(slice=part, audit=script)

        return context.collect(_SLICED, self._prefix, "audit", "auditing the baseline", choose)

    @property
    def slice(self) -> Slice:
        return self._sliced.slice

    @property
    def baseline(self) -> Script:
        """The baseline's audit."""
        return self._sliced.audit

    @cached_property
    def with_the_longest(self) -> "Runs | None":
        """The runs on a few records and the longest, which would distort a slice that is timed."""
        if not self.slice.records or self.slice.is_of_a_loader:
            return None
        part = self.slice.model_copy(update={"records": slicing.FIRST_RECORDS, "how": "longest"})
        return Runs(self._context, self._job, self._baseline, part)

    def _run(self, variant: Variant, plan: Plan) -> Script:
        known = {file.digest: file for file in self.baseline.files.values()}
        place = self._context.places.current
        ended = launching.run_once(place, variant, self._limits, plan, self.slice, list(known))
        script = ended.script
        # The reference is compared with the candidate too, so it needs the contents.
        if plan.perturbation:
            script.files = {name: known.get(f.digest, f) for name, f in script.files.items()}
        return script

    def _or_failure(self, variant: Variant, plan: Plan) -> Script:
        try:
            return self._run(variant, plan)
        except LaunchFailed as failure:
            if variant.key == self._baseline.key or not failure.is_the_variants:
                raise
            return Script(failure=failure.summary)

    def _collect(
        self, key: str, purpose: str, activity: str, variant: Variant, plan: Plan
    ) -> Script:
        if key not in self._stored:
            self._stored[key] = self._context.collect(
                _SCRIPTS,
                self._prefix + key,
                purpose,
                activity,
                lambda: self._or_failure(variant, plan),
            )
        return self._stored[key]

    def _following(self, unit: float) -> Plan:
        """Return the plan of an audit that chooses the baseline's tokens."""
        generations = [g.to_follow() for g in self.baseline.generations]
        return Plan(audit=True, generations=generations, near_tie=bounds.near_tie(unit))

    def reference(self, unit: float) -> Script:
        """Return the baseline's audit with its weights perturbed by `unit`."""
        plan = self._following(unit)
        plan.perturbation = unit
        plan.most_calls = self.slice.calls or None
        activity = "measuring the tolerances"
        return self._collect(f"reference/{unit}", "audit", activity, self._baseline, plan)

    @property
    def _coarsest(self) -> float:
        """The size of the coarsest rounding that a candidate may have."""
        allow = self._context.run.require(tables.SETUP).options.allow
        return bounds.unit(
            self.baseline.formats, ["bfloat16"] if within("precision", allow) else []
        )

    def audit(self, variant: Variant) -> Script:
        if variant.key == self._baseline.key:
            return self.baseline
        plan = self._following(self._coarsest)
        plan.coverage = Coverage.of(self.baseline) if self.slice.calls else None
        if self.slice.described:  # it may take other inputs, or get all of them another way
            plan.most_rows = 4 * self.baseline.rows + 1024
        return self._collect(variant.key, "audit", "auditing the candidate", variant, plan)

    def compare(self, variant: Variant, unit: float) -> Comparisons:
        return Comparisons.of(self.baseline, self.reference(unit), self.audit(variant), unit)

    def _timing(self, variant: Variant) -> Plan:
        """Return the plan of a timed run, which is stopped where the variant's audit was."""
        if not self.slice.calls and (variant.key not in self._stored or not self.slice.described):
            return Plan()
        audit = self.audit(variant)
        if audit.failure:
            failure = LaunchFailed("crashed", audit.failure)
            failure.variant_key = variant.key
            raise failure
        return Plan(most_calls=audit.calls if audit.was_stopped else None)

    def trial(self, variant: Variant) -> Script:
        plan = self._timing(variant)
        with self._context.spending("trial"):
            return self._run(variant, plan)

    def timed_or_failure(self, variant: Variant) -> Script:
        """Time a side of a pair.

        A candidate that would choose other tokens is made to choose the baseline's, at the cost of
        an audit. Shorter texts would otherwise pass for a speedup.
        """
        audit = self.audit(variant)
        plan = self._timing(variant)
        if any(generation.forced for generation in audit.generations):
            plan = self._following(self._coarsest).model_copy(
                update={"most_calls": plan.most_calls}
            )
        script = self._or_failure(variant, plan)
        return script.model_copy(update={"samples": [], "generations": [], "sites": []})

    def baseline_here(self, sealed: bool) -> Script:
        """Return a timed run of the baseline at this thread's place."""
        key = f"timed/{self._context.places.current.name}/{sealed}"
        variant = replace(self._baseline, sealed=sealed)
        return self._collect(key, "doctor", "timing the baseline", variant, self._timing(variant))
