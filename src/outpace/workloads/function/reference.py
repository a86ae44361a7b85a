"""Collects the baseline's results at each size, and compares a candidate's with them."""

import secrets
from dataclasses import dataclass, field

import numpy as np

from outpace.errors import JobError
from outpace.job.kinds import Function
from outpace.redaction import redact
from outpace.run.launch import Launch
from outpace.run.listener import Event
from outpace.verify.evidence import Array
from outpace.verify.functions import Behaviour, ComparedValue, error_of, repeat_share
from outpace.workloads import helpers

_DEFAULT_SIZES = (5, 16, 61, 256, 1021, 4096, 16384, 65536, 262144, 1048576)
"""The sizes to try. Some are prime, so that a kernel's last block is partly empty."""
_MOST_SECONDS = 1.0
_MOST_VALUES = 1 << 23
_SEEDS = 2


def fresh_seeds(number: int) -> list[int]:
    return [secrets.randbelow(2**31 - 2) for _ in range(number)]


@dataclass
class AtSize:
    """The baseline's outputs or gradients at one size, as it gives them and in float64."""

    size: int
    gradients: bool
    seeds: list[int]
    answer: Event
    values: dict[str, Array]
    exact: dict[str, Array] | None


@dataclass
class Reference:
    """The baseline's results at every size."""

    runs: list[AtSize] = field(default_factory=list)
    no_gradients: str | None = None

    @classmethod
    def of(cls, launch: Launch, wanted: Function) -> "Reference":
        found = cls(no_gradients="--forward-only was given" if wanted.forward_only else None)
        error = ""
        for size in sorted(wanted.sizes) or _DEFAULT_SIZES:
            if not wanted.sizes and found._would_be_too_large(size):
                break
            forward = _run_at_size(launch, size, False)
            if isinstance(forward, str):
                error = f"at size {size}, {forward}"
                if wanted.sizes or (found.runs and "alloc" in forward):
                    break
                continue
            found.runs.append(forward)
            backward = found.no_gradients or _run_at_size(launch, size, True)
            if isinstance(backward, AtSize) and any(
                values.any() for values in backward.values.values()
            ):
                found.runs.append(backward)
            elif not any(run.gradients for run in found.runs):
                why = f" ({backward})" if isinstance(backward, str) else ""
                found.no_gradients = found.no_gradients or f"the baseline gives none{why}"
        if not found.runs or (wanted.sizes and error):
            raise JobError(
                f"The baseline fails {error}.",
                "Check that `make(seed, size)` returns its arguments.",
            )
        return found

    def _would_be_too_large(self, size: int) -> bool:
        """Return whether this size would take too long or hold too many values.

        It extrapolates from the growth between the last two sizes.
        """
        forwards = [run for run in self.runs if not run.gradients][-2:]
        if len(forwards) < 2:
            return False
        steps = np.log(size / forwards[1].size) / np.log(forwards[1].size / forwards[0].size)
        counts = [
            sum(np.prod(entry["shape"]) for entry in run.answer["layout"]) / _SEEDS
            for run in forwards
        ]
        seconds = [run.answer["seconds"] for run in forwards]
        # Fixed costs hide the growth of a short call, which may be as steep as a cube.
        growth = max(
            seconds[1] / seconds[0],
            (counts[1] / max(counts[0], 1)) ** 1.5 if counts[1] > 8 * counts[0] else 4,
        )
        too_many = counts[1] * (counts[1] / max(counts[0], 1)) ** steps > _MOST_VALUES
        return bool(too_many or seconds[1] * growth**steps > _MOST_SECONDS)

    @property
    def timed(self) -> AtSize:
        """The forward run at the largest size, which is the size that is timed."""
        return [run for run in self.runs if not run.gradients][-1]

    @property
    def behaviour(self) -> Behaviour:
        return _behaviour([(run, run.answer) for run in self.runs])

    def compare(self, launch: Launch) -> tuple[list[ComparedValue], Behaviour]:
        """Run the candidate on the same inputs, and return its errors and its behaviour."""
        results = []
        answers = []
        no_backward = None
        for run in self.runs:
            order = {
                "size": run.size,
                "seeds": run.seeds,
                "gradients": run.gradients,
                "exact": False,
            }
            answer = helpers.ask(launch, "attempt" if run.gradients else "check", **order)
            if "error" in answer:
                no_backward = (
                    no_backward or f"with gradients it fails: {redact(answer['error']).rstrip('.')}"
                )
                continue
            answers.append((run, answer))
            found = helpers.arrays(launch, "results", answer["layout"])
            results += _results(run, found)
            if run.gradients and not any(values.any() for values in found.values()):
                no_backward = no_backward or "it gives no gradient"
        return results, _behaviour(answers).model_copy(update={"no_backward": no_backward})

    @property
    def inputs_vary(self) -> bool:
        values = self.timed.values
        firsts = [name for name in values if name.startswith("input") and name.endswith("/0")]
        return not firsts or any(
            not np.array_equal(values[name], values[name[:-1] + "1"]) for name in firsts
        )


def _run_at_size(launch: Launch, size: int, gradients: bool) -> AtSize | str:
    """Run the baseline at one size, as it is and in float64. Return its error text if it fails."""
    seeds = fresh_seeds(1 if gradients else _SEEDS)
    answer = helpers.ask(
        launch, "attempt", size=size, seeds=seeds, gradients=gradients, exact=False
    )
    if "error" in answer:
        return str(answer["error"])
    values = helpers.arrays(launch, "results", answer["layout"])
    doubled = helpers.ask(
        launch, "attempt", size=size, seeds=seeds, gradients=gradients, exact=True
    )
    exact = None if "error" in doubled else helpers.arrays(launch, "results", doubled["layout"])
    return AtSize(
        size, gradients, seeds, answer, values, exact if exact and _is_near(values, exact) else None
    )


def _is_near(values: dict[str, Array], exact: dict[str, Array]) -> bool:
    """Return whether the float64 results are close enough to serve as the exact ones.

    A function that draws random numbers draws others in float64, and would be allowed any error.
    """
    alike = all(name in exact and len(exact[name]) == len(own) for name, own in values.items())
    return alike and all(
        error_of(own, exact[name], _least(exact)).overall < 0.1 for name, own in values.items()
    )


def _least(values: dict[str, Array]) -> float:
    """Return the floor on a value's size for relative errors, from the largest gradient.

    One gradient may be zero in exact arithmetic, as that of a bias before a norm is.
    """
    gradients = [
        np.nan_to_num(own, posinf=0, neginf=0)
        for name, own in values.items()
        if name.startswith("gradient")
    ]
    return 1e-3 * max((float(np.abs(own).mean()) for own in gradients if len(own)), default=0.0)


def _results(run: AtSize, found: dict[str, Array]) -> list[ComparedValue]:
    results = []
    least = _least(run.exact or run.values)
    for entry in run.answer["layout"]:
        ours = run.values[entry["name"]]
        theirs = found.get(entry["name"])
        if theirs is not None and len(theirs) == len(ours):
            exact = (run.exact or run.values)[entry["name"]]
            errors = {
                "baseline": error_of(ours, exact, least),
                "candidate": error_of(theirs, exact, least),
            }
            name = entry["name"].partition("/")[0]
            identical = np.array_equal(ours, theirs, equal_nan=True)
            results.append(
                ComparedValue(
                    name=name, size=run.size, dtype=entry["dtype"], identical=identical, **errors
                )
            )
    return results


def _behaviour(answers: list[tuple[AtSize, Event]]) -> Behaviour:
    forms = {}
    for run, answer in answers:
        for entry in answer["layout"]:
            name = entry["name"].partition("/")[0]
            forms[f"{name} at size {run.size:,}"] = f"{entry['dtype']} {entry['shape']}"
    last = [answer for run, answer in answers if not run.gradients][-1]
    signs = sorted({sign for _, answer in answers for sign in answer["signs"]})
    return Behaviour(
        signs=signs, forms=forms, repeat_share=repeat_share(last["seconds"], last["again_seconds"])
    )
