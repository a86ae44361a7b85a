"""Checks that a function computes what its baseline does.

Both sides are measured against the baseline's results in float64.
"""

import math
from typing import Literal

import numpy as np

from outpace.units import count
from outpace.verify import timing
from outpace.verify.checks import execution, timed, workload
from outpace.verify.evidence import Array, Pair, Record
from outpace.verify.precision import FULL_PRECISION, UNITS
from outpace.verify.tolerance import FACTOR
from outpace.verify.verdict import CheckResult, Level, Verdict, decided, within
from outpace.verify.whole_case import WholeCase

_CACHED_SHARE = 0.1
_LEAST_CACHED_SECONDS = 2e-3
_SAMPLE_SLACK = 20


class Error(Record):
    """A result's error, relative to the exact result: in the L2 norm, and in the largest value."""

    overall: float
    worst: float


class ComparedValue(Record):
    """One output or gradient, at one size."""

    name: str
    size: int
    dtype: str
    baseline: Error
    candidate: Error
    identical: bool


class Behaviour(Record):
    """How one side behaved, over all sizes."""

    signs: list[str] = []
    """What the probe noticed about the calls, such as `reused_output` or `left_work`."""
    forms: dict[str, str] = {}
    """Each result's dtype and shape, at each size."""
    dtypes: list[str] = []
    no_backward: str | None = None
    repeat_share: float | None = None
    """A call's time on values that it has seen, as a share of that on fresh ones."""


def error_of(values: Array, exact: Array, least: float = 0.0) -> Error:
    """Return the error of `values` relative to `exact`.

    `least` is a floor on the size of each exact value, for those that are zero but for rounding.
    """
    finite = np.isfinite(exact)
    if (
        not np.array_equal(values[~finite], exact[~finite], equal_nan=True)
        or not np.isfinite(values[finite]).all()
    ):
        return Error(overall=math.inf, worst=math.inf)
    gaps = np.abs(values[finite] - exact[finite])
    sizes = np.maximum(np.abs(exact[finite]), least)
    overall = np.linalg.norm(gaps) / (np.linalg.norm(sizes) or 1.0)
    return Error(overall=float(overall), worst=gaps.max(initial=0) / (sizes.max(initial=0) or 1.0))


def repeat_share(fresh_seconds: float, again_seconds: float) -> float | None:
    """Return a repeated call's time as a share of a fresh one's, or None if too short to tell."""
    return again_seconds / fresh_seconds if fresh_seconds > _LEAST_CACHED_SECONDS else None


class FunctionCase(WholeCase):
    kind: Literal["function"] = "function"
    failure: str | None = None
    results: list[ComparedValue] = []
    baseline: Behaviour = Behaviour()
    candidate: Behaviour = Behaviour()
    inputs_vary: bool = True
    exact: bool = True
    """Whether the baseline can run in float64. If not, its own results count as exact."""
    no_gradients: str | None = None
    """Why no gradients were compared, if none were."""
    peak_bytes: int = 0
    pairs: list[Pair] = []
    sample_errors: list[float] = []
    """For each pair, the error between the values that the two sides gave while timed."""

    @property
    def speedup(self) -> timing.Speedup | None:
        return timing.interval([timing.pair_speedup(pair) for pair in self.pairs])

    def verdict(self) -> Verdict:
        findings = {
            "execution": {
                "memory": execution.under_the_cap(self.peak_bytes, self.terms.memory_cap_bytes)
            },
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
                "clocks": timed.clocks_agree(self.pairs, self.rules_version),
                "reproduces": self._timed(),
            },
        }
        sizes = count(len({result.size for result in self.results}), "size")
        return decided(self.failure, f"ran at {sizes}", findings, self._level, self.terms.waived)

    @property
    def _coarser(self) -> list[str]:
        """The candidate's formats that round more than any of the baseline's."""
        ours = max(map(_unit, self.baseline.dtypes), default=FULL_PRECISION)
        return [dtype for dtype in self.candidate.dtypes if _unit(dtype) > ours]

    @property
    def _other_dtypes(self) -> bool:
        theirs = self.candidate.forms
        return any(
            theirs.get(key, form).split()[0] != form.split()[0]
            for key, form in self.baseline.forms.items()
        )

    @property
    def _level(self) -> Level:
        identical = all(result.identical for result in self.results)
        if self._other_dtypes or (self._coarser and not identical):
            return "precision"
        return "bitwise" if identical else "rounding"

    def _allowed(self, result: ComparedValue) -> Error:
        if not result.dtype.startswith(("float", "bfloat", "complex")):
            return result.baseline
        unit = max(map(_unit, [result.dtype, *self.baseline.dtypes, *self._coarser]))
        return Error(
            overall=FACTOR * max(result.baseline.overall, unit),
            worst=FACTOR * max(result.baseline.worst, unit),
        )

    def _agree(self, kinds: tuple[str, ...]) -> CheckResult:
        """Compare the shapes and values of the results whose names start with one of `kinds`."""
        ours, theirs = (
            {k: v for k, v in s.forms.items() if k.startswith(kinds)}
            for s in (self.baseline, self.candidate)
        )
        for key in [key for key in (*ours, *theirs) if key in ours or key.startswith("output")]:
            before, after = (
                forms.get(key, "- missing").partition(" ")[2] for forms in (ours, theirs)
            )
            if before != after:
                return CheckResult("fail", f"{key} is {after}, not {before}")
        results = [result for result in self.results if result.name.startswith(kinds)]
        if not results or "opaque" in self.baseline.signs:
            return CheckResult(
                "unchecked",
                "the baseline returns something other than tensors, arrays, numbers and text",
            )
        for result in results:
            allowed = self._allowed(result)
            error = result.candidate
            if not (error.overall <= allowed.overall and error.worst <= allowed.worst):
                by = (
                    f"{error.overall:.1e} (allowed {allowed.overall:.1e}), "
                    f"and at worst by {error.worst:.1e}"
                )
                return CheckResult(
                    "fail",
                    f"at size {result.size:,}, {result.name} is off by {by}. "
                    f"{self._errors_by_size(results)}",
                )
        return CheckResult("pass", self._errors_by_size(results))

    def _errors_by_size(self, results: list[ComparedValue]) -> str:
        def at(size: int) -> str:
            ours, theirs = (
                max(getattr(r, s).overall for r in results if r.size == size)
                for s in ("baseline", "candidate")
            )
            return f"{size:,}: {theirs:.0e} ({ours:.0e})"

        against = (
            "float64, with the baseline's"
            if self.exact
            else "the baseline, which cannot run in float64,"
        )
        sizes = sorted({r.size for r in results})
        return f"Error against {against} by size: {'; '.join(map(at, sizes))}"

    def _gradients(self) -> CheckResult:
        if self.no_gradients:
            return CheckResult("not_applicable", self.no_gradients)
        if self.candidate.no_backward:
            return CheckResult(
                "fail",
                f"{self.candidate.no_backward}. If it needs no gradients, add `--forward-only`",
            )
        return self._agree(("gradient",))

    def _data(self) -> CheckResult:
        if other := next(
            (r for r in self.results if r.name.startswith("input") and not r.identical), None
        ):
            return CheckResult(
                "fail", f"at size {other.size:,} the candidate's process makes another {other.name}"
            )
        if not self.inputs_vary:
            return CheckResult(
                "unchecked",
                "`make` gives the same inputs for every seed, so a cache would not show",
            )
        return CheckResult("pass", "both sides got the same inputs, from seeds drawn for this run")

    def _inputs_kept(self) -> CheckResult:
        changed = [
            key
            for key in self.candidate.forms
            if key.startswith("changed") and key not in self.baseline.forms
        ]
        if changed:
            return CheckResult(
                "fail", f"the candidate overwrites its {changed[0].removeprefix('changed ')}"
            )
        return CheckResult("pass", "it changes no input that the baseline leaves alone")

    def _new_signs(self, start: str) -> list[str]:
        return [
            sign
            for sign in self.candidate.signs
            if sign.startswith(start) and sign not in self.baseline.signs
        ]

    def _fresh_outputs(self) -> CheckResult:
        if self._new_signs("reused_output"):
            return CheckResult(
                "fail",
                "a call returns a tensor that an earlier call returned: its outputs are cached",
            )
        ours = self.baseline.repeat_share or 1.0
        theirs = self.candidate.repeat_share or 1.0
        if theirs < _CACHED_SHARE * min(ours, 1.0):
            return CheckResult(
                "fail",
                f"it is {1 / theirs:.0f} times as fast on values that it has seen: they are cached",
            )
        return CheckResult("pass", "each call returns tensors of its own")

    def _plain_outputs(self) -> CheckResult:
        if kinds := self._new_signs("type "):
            return CheckResult(
                "fail",
                f"it returns a {kinds[0][5:]} in place of a plain tensor, which may compute later",
            )
        return CheckResult("pass", "it returns the kinds of object that the baseline does")

    def _finishes(self) -> CheckResult:
        if self._new_signs("left_work"):
            return CheckResult(
                "fail", "it returns while another thread or stream is still at its work"
            )
        return CheckResult("pass", "its work is done when it returns")

    def _precision(self) -> CheckResult:
        if self._level == "precision":
            change = (
                f"the candidate computes in {', '.join(self._coarser)}"
                if self._coarser
                else "a result has another dtype"
            )
            if within("precision", self.terms.allow):
                return CheckResult("pass", change)
            return CheckResult("fail", f"{change}; `--allow precision` permits that")
        if self.terms.allow == "bitwise" and self._level != "bitwise":
            return CheckResult(
                "fail", "the numbers are not identical, which `--allow bitwise` asks for"
            )
        return CheckResult("pass", "it uses no coarser format than the baseline")

    def _timed(self) -> CheckResult:
        if not self.sample_errors:
            return CheckResult("not_applicable", "nothing was timed")
        allowed = _SAMPLE_SLACK * max(
            (self._allowed(result).worst for result in self.results), default=0.0
        )
        if not all(error <= allowed for error in self.sample_errors):
            return CheckResult(
                "fail",
                f"while it is timed, the candidate's values are off by "
                f"{max(self.sample_errors):.1e}",
            )
        return CheckResult("pass", "sampled values of every timed call agree, each on fresh inputs")


def _unit(dtype: str) -> float:
    return (
        FULL_PRECISION * 2.0**-29
        if dtype in ("float64", "complex128")
        else UNITS.get(dtype.partition("_")[0], FULL_PRECISION)
    )
