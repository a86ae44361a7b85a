"""Turns the comparisons of an inference script's runs into a verdict."""

from typing import Literal

from outpace.units import count
from outpace.verify import timing
from outpace.verify.checks import execution, workload
from outpace.verify.evidence import Record
from outpace.verify.inference import generations, outputs, samples
from outpace.verify.inference.evidence import Comparison, Script
from outpace.verify.verdict import CheckResult, Level, Verdict, decided, within
from outpace.verify.whole_case import WholeCase

_NO_DROPOUT = "dropout is on in the {}, so its outputs are random: call `model.eval()`"


class Times(Record):
    seconds: float
    startup_seconds: float


class Scale(Record):
    """How the whole job exceeds a slice."""

    work: float
    """How many times as much work it is at least."""
    startup_seconds: float = 0.0
    """How much longer the baseline takes to start on the whole input."""


def whole_seconds(
    ours: Times | Script, theirs: Times | Script, scale: Scale
) -> tuple[float, float]:
    """Return each side's time for the whole job, from its time on a slice.

    Where the candidate starts later, it may have moved work there, which grows with the input.
    """
    before, after = (
        start + scale.startup_seconds + scale.work * (run.seconds - start)
        for run in (ours, theirs)
        for start in [min(run.startup_seconds, ours.startup_seconds)]
    )
    return before, after


def speedup_of(ours: Times | Script, theirs: Times | Script, scale: Scale | None) -> float:
    """Return the baseline's time for the whole job over the candidate's, start-up included.

    The job may be longer than `scale` says. So a slice gets at most its speedup after start-up.
    """
    if scale is None:
        return ours.seconds / theirs.seconds
    before, after = whole_seconds(ours, theirs, scale)
    working = (ours.seconds - ours.startup_seconds) / (theirs.seconds - theirs.startup_seconds)
    return min(before / after, working)


class Comparisons(Record):
    samples: Comparison = Comparison()
    generations: Comparison = Comparison()
    files: Comparison = Comparison()
    printed: Comparison = Comparison()

    @classmethod
    def of(cls, baseline: Script, reference: Script, audit: Script, unit: float) -> "Comparisons":
        """Compare an audit with the baseline's. `reference` has weights perturbed by `unit`."""
        found = cls(
            samples=samples.compare(baseline, reference, audit, unit),
            generations=generations.compare(baseline, reference, audit, unit),
        )
        if not (baseline.was_stopped or audit.was_stopped):
            floor = found.samples.allowed
            found.files = outputs.compare_files(baseline, reference, audit, unit, floor)
            found.printed = outputs.compare_printed(baseline, reference, audit, unit, floor)
        # Results that agree number by number outweigh inputs that only seem to be lost, as they do
        # when samples are packed or share a prefix.
        if found.samples.lacks_inputs and found.files.error and not found.files.problem:
            found.samples.doubt = found.samples.problem
            found.samples.problem = ""
        return found

    def with_problems_of(self, other: "Comparisons") -> "Comparisons":
        return Comparisons(
            **{
                name: max(ours, theirs, key=lambda found: (bool(found.problem), bool(found.doubt)))
                for (name, ours), (_, theirs) in zip(self, other, strict=True)
            }
        )


class InferenceCase(WholeCase):
    """Holds the comparisons' findings. The runs that they come from are stored apart."""

    kind: Literal["inference"] = "inference"
    failure: str | None = None
    found: Comparisons = Comparisons()
    calls: int = 0
    formats: tuple[list[str], list[str]] = ([], [])
    drops_out: tuple[bool, bool] = (False, False)
    peak_bytes: int = 0
    slice: str = ""
    """The part of the job that ran, in words. Empty for the whole job."""
    scale: Scale | None = None
    stops_compiling: bool = False
    splits_a_partial_batch: bool = False
    """Whether the slice is less than one of the job's batches, and the candidate divides it."""
    was_stopped: bool = False
    chose_other_tokens: bool = False
    timed: list[Comparison] = []
    """What each of the candidate's timed runs wrote and printed, against the baseline's audit."""
    pairs: list[tuple[Times, Times]] = []

    @property
    def speedups(self) -> list[float]:
        return [speedup_of(ours, theirs, self.scale) for ours, theirs in self.pairs]

    @property
    def speedup(self) -> timing.Speedup | None:
        return timing.interval(self.speedups)

    def verdict(self) -> Verdict:
        found = self.found
        findings = {
            "execution": {
                "memory": execution.under_the_cap(self.peak_bytes, self.terms.memory_cap_bytes)
            },
            "workload": {
                "locked_files": workload.untouched(self.terms),
                "whole_input": self._whole_input(),
            },
            "numerics": {
                "samples": self._of_the_model(found.samples, "sample", "the job only generates"),
                "generations": self._of_the_model(found.generations, "text", "none is generated"),
                "files": self._of_the_end(found.files, "file", "the job writes none"),
                "printed": self._of_the_end(found.printed, "line", "the job prints no result"),
                "precision": self._precision(),
            },
            "timing": {"reproduces": self._reproduces()},
        }
        ran = f"made {count(self.calls, 'call')} of a model"
        return decided(self.failure, ran, findings, self._level, self.terms.waived)

    @property
    def _level(self) -> Level:
        if self.formats[0] != self.formats[1]:
            return "precision"
        parts = [*dict(self.found).values(), *self.timed]
        differs = self.chose_other_tokens or any(part.error or part.doubt for part in parts)
        return "rounding" if differs else "bitwise"

    def _of_the_model(self, found: Comparison, noun: str, when_empty: str) -> CheckResult:
        result = _result(found, noun, when_empty)
        parts = dict(self.found).values()
        if not any(part.compared or part.problem or part.doubt for part in parts):
            return CheckResult("unchecked", "no model returns a tensor, and the job has no result")
        if found.is_another_form and self.found.files.compared and not self.was_stopped:
            return result._replace(required=False)  # the files hold the results
        if result.status == "fail" and any(self.drops_out):
            side = "baseline" if self.drops_out[0] else "candidate"
            return result._replace(detail=f"{result.detail}; {_NO_DROPOUT.format(side)}")
        return result

    def _of_the_end(self, found: Comparison, noun: str, when_empty: str) -> CheckResult:
        if not self.was_stopped:
            return _result(found, noun, when_empty)
        return CheckResult(
            "unchecked",
            "the job was stopped before its end. Give it a smaller input, or raise `--time`",
            required=self.terms.has_written_code,
        )

    def _whole_input(self) -> CheckResult:
        if self.slice and self.stops_compiling:
            return CheckResult(
                "unchecked",
                "only the baseline compiles its model, which may pay on the whole job and not on "
                "a slice. Raise `--time`",
            )
        if self.splits_a_partial_batch:
            return CheckResult(
                "unchecked", f"batch sizes cannot be compared, since {self.slice}. Raise `--time`"
            )
        if self.slice:
            return CheckResult("unchecked", f"the job is long: {self.slice}", required=False)
        return CheckResult("pass", "the job ran to its end on all of its input")

    def _precision(self) -> CheckResult:
        if self._level == "rounding" and self.terms.allow == "bitwise":
            return CheckResult("fail", "the outputs are not identical, as `--allow bitwise` asks")
        ours, theirs = (", ".join(formats) or "the default" for formats in self.formats)
        if self._level != "precision":
            return CheckResult("pass", f"both sides use {ours}")
        if within("precision", self.terms.allow):
            return CheckResult("pass", f"{theirs} against {ours}")
        return CheckResult("fail", f"{theirs} against {ours}; `--allow precision` permits that")

    def _reproduces(self) -> CheckResult:
        if not self.timed:
            return CheckResult("not_applicable", "nothing was timed")
        if problem := next((run.problem for run in self.timed if run.problem), None):
            return CheckResult("fail", f"in a timed run, {problem}")
        if doubt := next((run.doubt for run in self.timed if run.doubt), None):
            return CheckResult("unchecked", doubt, required=False)
        return CheckResult("pass", f"{count(len(self.timed), 'timed run')} do what the audit did")


def _result(found: Comparison, noun: str, when_empty: str) -> CheckResult:
    if found.problem:
        return CheckResult("fail", found.problem)
    if found.doubt:
        return CheckResult("unchecked", found.doubt)
    if not found.compared:
        return CheckResult("not_applicable", found.remark or when_empty)
    within_bounds = f" within {found.error:.1e} (allowed {found.allowed:.1e})"
    verb = "agrees" if found.compared == 1 else "agree"
    detail = f"{count(found.compared, noun)} {verb}{within_bounds if found.error else ''}"
    return CheckResult("pass", "; ".join(filter(None, [detail, found.remark])))
