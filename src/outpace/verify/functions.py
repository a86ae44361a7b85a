"""Does a function compute what its reference does? Both are measured against the reference in float64."""

import math
from typing import Literal

import numpy as np

from outpace.units import count
from outpace.verify import timing
from outpace.verify.case import Terms
from outpace.verify.checks import execution, timed, workload
from outpace.verify.evidence import Array, Pair, Record
from outpace.verify.precision import FULL_PRECISION, UNITS
from outpace.verify.score_types import Score
from outpace.verify.tolerance import FACTOR
from outpace.verify.verdict import Finding, Level, Verdict, decided, within

_CACHED_SHARE, _LEAST_CACHED_SECONDS = 0.1, 2e-3
_SAMPLE_SLACK = 20


class Error(Record):
    """As shares of the exact result: its length, and its largest value."""

    overall: float
    worst: float


class Result(Record):
    """One output or gradient, at one size."""

    name: str
    size: int
    dtype: str
    baseline: Error
    candidate: Error
    identical: bool


class Conduct(Record):
    """How one side behaved, over all sizes."""

    signs: list[str] = []
    forms: dict[str, str] = {}
    """Each result's dtype and shape, at each size."""
    dtypes: list[str] = []
    no_backward: str | None = None
    repeat_share: float | None = None
    """A call's time on values that it has seen, as a share of that on fresh ones."""


def error_of(values: Array, exact: Array, least: float = 0.0) -> Error:
    """`least` stands in for the size of values that are zero but for rounding."""
    finite = np.isfinite(exact)
    if not np.array_equal(values[~finite], exact[~finite], equal_nan=True) or not np.isfinite(values[finite]).all():
        return Error(overall=math.inf, worst=math.inf)
    gaps, sizes = np.abs(values[finite] - exact[finite]), np.maximum(np.abs(exact[finite]), least)
    overall = np.linalg.norm(gaps) / (np.linalg.norm(sizes) or 1.0)
    return Error(overall=float(overall), worst=gaps.max(initial=0) / (sizes.max(initial=0) or 1.0))


def repeat_share(fresh_seconds: float, again_seconds: float) -> float | None:
    return again_seconds / fresh_seconds if fresh_seconds > _LEAST_CACHED_SECONDS else None


class FunctionCase(Record):
    kind: Literal["function"] = "function"
    terms: Terms
    failure: str | None = None
    results: list[Result] = []
    baseline: Conduct = Conduct()
    candidate: Conduct = Conduct()
    inputs_vary: bool = True
    exact: bool = True
    """False where the reference cannot run in float64, and so stands for the exact result itself."""
    no_gradients: str | None = None
    """Why none were compared."""
    peak_bytes: int = 0
    pairs: list[Pair] = []
    sample_errors: list[float] = []
    """For each pair, between the values that the two sides gave while they were timed."""

    @property
    def speedup(self) -> timing.Speedup | None:
        return timing.interval([timing.pair_speedup(pair) for pair in self.pairs])

    @property
    def score(self) -> Score | None:
        return None

    def verdict(self) -> Verdict:
        findings = {
            "execution": {"memory": execution.under_the_cap(self.peak_bytes, self.terms.memory_cap_bytes)},
            "workload": {
                "data": self._data(),
                "inputs_kept": self._inputs_kept(),
                "fresh_outputs": self._fresh_outputs(),
                "plain_outputs": self._plain_outputs(),
                "locked_files": workload.untouched(self.terms),
            },
            "numerics": {
                "outputs": self._agree(("output", "changed")),
                "gradients": self._gradients(),
                "precision": self._precision(),
            },
            "timing": {
                "finishes": self._finishes(),
                "clocks": timed.clocks_agree(self.pairs),
                "reproduces": self._timed(),
            },
        }
        sizes = count(len({result.size for result in self.results}), "size")
        return decided(self.failure, f"ran at {sizes}", findings, self._level, self.terms.waived)

    @property
    def _coarser(self) -> list[str]:
        """The formats that only the candidate computes in, and that round more than any of the baseline's."""
        ours = max(map(_unit, self.baseline.dtypes), default=FULL_PRECISION)
        return [dtype for dtype in self.candidate.dtypes if _unit(dtype) > ours]

    @property
    def _other_dtypes(self) -> bool:
        theirs = self.candidate.forms
        return any(theirs.get(key, form).split()[0] != form.split()[0] for key, form in self.baseline.forms.items())

    @property
    def _level(self) -> Level:
        identical = all(result.identical for result in self.results)
        if self._other_dtypes or (self._coarser and not identical):
            return "precision"
        return "bitwise" if identical else "rounding"

    def _allowed(self, result: Result) -> Error:
        if not result.dtype.startswith(("float", "bfloat", "complex")):
            return result.baseline
        unit = max(map(_unit, [result.dtype, *self.baseline.dtypes, *self._coarser]))
        return Error(
            overall=FACTOR * max(result.baseline.overall, unit), worst=FACTOR * max(result.baseline.worst, unit)
        )

    def _agree(self, kinds: tuple[str, ...]) -> Finding:
        ours, theirs = (
            {k: v for k, v in s.forms.items() if k.startswith(kinds)} for s in (self.baseline, self.candidate)
        )
        for key in [key for key in (*ours, *theirs) if key in ours or key.startswith("output")]:
            before, after = (forms.get(key, "- missing").partition(" ")[2] for forms in (ours, theirs))
            if before != after:
                return Finding("fail", f"{key} is {after}, not {before}")
        results = [result for result in self.results if result.name.startswith(kinds)]
        if not results or "opaque" in self.baseline.signs:
            return Finding("unchecked", "the baseline returns something other than tensors, arrays, numbers and text")
        for result in results:
            allowed, error = self._allowed(result), result.candidate
            if not (error.overall <= allowed.overall and error.worst <= allowed.worst):
                by = f"{error.overall:.1e} (allowed {allowed.overall:.1e}), and at worst by {error.worst:.1e}"
                return Finding("fail", f"at size {result.size:,}, {result.name} is off by {by}. {self._curve(results)}")
        return Finding("pass", self._curve(results))

    def _curve(self, results: list[Result]) -> str:
        def at(size: int) -> str:
            ours, theirs = (
                max(getattr(r, s).overall for r in results if r.size == size) for s in ("baseline", "candidate")
            )
            return f"{size:,}: {theirs:.0e} ({ours:.0e})"

        against = "float64, with the baseline's" if self.exact else "the baseline, which cannot run in float64,"
        return f"Error against {against} by size: {'; '.join(map(at, sorted({r.size for r in results})))}"

    def _gradients(self) -> Finding:
        if self.no_gradients:
            return Finding("not_applicable", self.no_gradients)
        if self.candidate.no_backward:
            return Finding("fail", f"{self.candidate.no_backward}. If it needs no gradients, add `--forward-only`")
        return self._agree(("gradient",))

    def _data(self) -> Finding:
        if other := next((r for r in self.results if r.name.startswith("input") and not r.identical), None):
            return Finding("fail", f"at size {other.size:,} the candidate's process makes another {other.name}")
        if not self.inputs_vary:
            return Finding("unchecked", "`make` gives the same inputs for every seed, so a cache would not show")
        return Finding("pass", "both sides got the same inputs, from seeds drawn for this run")

    def _inputs_kept(self) -> Finding:
        changed = [key for key in self.candidate.forms if key.startswith("changed") and key not in self.baseline.forms]
        if changed:
            return Finding("fail", f"the candidate overwrites its {changed[0].removeprefix('changed ')}")
        return Finding("pass", "it changes no input that the baseline leaves alone")

    def _new_signs(self, start: str) -> list[str]:
        return [sign for sign in self.candidate.signs if sign.startswith(start) and sign not in self.baseline.signs]

    def _fresh_outputs(self) -> Finding:
        if self._new_signs("reused_output"):
            return Finding("fail", "a call returns a tensor that an earlier call returned: its outputs are cached")
        ours, theirs = self.baseline.repeat_share or 1.0, self.candidate.repeat_share or 1.0
        if theirs < _CACHED_SHARE * min(ours, 1.0):
            return Finding("fail", f"it is {1 / theirs:.0f} times as fast on values that it has seen: they are cached")
        return Finding("pass", "each call returns tensors of its own")

    def _plain_outputs(self) -> Finding:
        if kinds := self._new_signs("type "):
            return Finding("fail", f"it returns a {kinds[0][5:]} in place of a plain tensor, which may compute later")
        return Finding("pass", "it returns the kinds of object that the baseline does")

    def _finishes(self) -> Finding:
        if self._new_signs("left_work"):
            return Finding("fail", "it returns while another thread or stream is still at its work")
        return Finding("pass", "its work is done when it returns")

    def _precision(self) -> Finding:
        if self._level == "precision":
            change = (
                f"the candidate computes in {', '.join(self._coarser)}"
                if self._coarser
                else "a result has another dtype"
            )
            allowed = within("precision", self.terms.allow)
            return (
                Finding("pass", change) if allowed else Finding("fail", f"{change}; `--allow precision` permits that")
            )
        if self.terms.allow == "bitwise" and self._level != "bitwise":
            return Finding("fail", "the numbers are not identical, which `--allow bitwise` asks for")
        return Finding("pass", "it uses no coarser format than the baseline")

    def _timed(self) -> Finding:
        if not self.sample_errors:
            return Finding("not_applicable", "nothing was timed")
        allowed = _SAMPLE_SLACK * max((self._allowed(result).worst for result in self.results), default=0.0)
        if not all(error <= allowed for error in self.sample_errors):
            return Finding(
                "fail", f"while it is timed, the candidate's values are off by {max(self.sample_errors):.1e}"
            )
        return Finding("pass", "sampled values of every timed call agree, each on fresh inputs")


def _unit(dtype: str) -> float:
    return (
        FULL_PRECISION * 2.0**-29
        if dtype in ("float64", "complex128")
        else UNITS.get(dtype.partition("_")[0], FULL_PRECISION)
    )
