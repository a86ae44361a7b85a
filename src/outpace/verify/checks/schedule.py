"""Checks that both sides make the same updates, by the same rule."""

import numpy as np

from outpace.units import count
from outpace.verify.case import Case, Runs
from outpace.verify.checks import finalist
from outpace.verify.evidence import Audit, Rule
from outpace.verify.verdict import CheckResult

_SHARE_OF_PEAK = 0.005
"""A schedule's length may differ by a step or two, if it is computed from another batch size."""


def updates(case: Case) -> CheckResult:
    baseline = case.real.baseline
    candidate = case.real.candidate
    if candidate.length < baseline.length:
        return CheckResult(
            "fail",
            f"the candidate ends after {count(candidate.length, 'update')}, "
            "and the baseline goes on",
            candidate.length + 1,
        )
    if candidate.length > baseline.length:
        return CheckResult(
            "fail",
            f"the baseline ends after {count(baseline.length, 'update')}, "
            "and the candidate goes on",
        )
    if changed := finalist.other_schedule(case.real, "length"):
        return CheckResult("fail", f"the run has another length: {changed}")
    ours = baseline.ranks[0].first_step
    theirs = candidate.ranks[0].first_step
    if ours != theirs:
        return CheckResult(
            "fail", f"the candidate starts from step {theirs:,}, and the baseline from {ours:,}"
        )
    return CheckResult(
        "pass", f"both make {count(baseline.length, 'update')}, starting from step {ours:,}"
    )


def optimizer(case: Case) -> CheckResult:
    runs = case.real
    pairs = zip(runs.baseline.ranks[0].updates, runs.candidate.ranks[0].updates, strict=False)
    for number, (ours, theirs) in enumerate(pairs, 1):
        if difference := _other_rule(ours.steps, theirs.steps):
            return CheckResult("fail", f"at update {number}, {difference}", number)
    if case.rules > 2 and not runs.baseline.has_ended and (later := _other_schedule(runs)):
        return CheckResult("fail", later)
    rules = sorted(
        {step.rule for update in runs.baseline.ranks[0].updates for step in update.steps}
    )
    if rules == ["_Marked"]:
        return CheckResult(
            "not_applicable", "the job has no optimizer object; `weights` checks its updates"
        )
    return CheckResult(
        "pass", f"{', '.join(rules)} with the same hyperparameters and learning rates"
    )


def _other_schedule(runs: Runs) -> str | None:
    """Describe how the learning rate will differ after the audited updates, if it will."""
    if changed := finalist.other_schedule(runs, "learning rate"):
        return f"the learning rate has another schedule: {changed}"
    ours, theirs = (audit.ranks[0].schedulers for audit in (runs.baseline, runs.candidate))
    # Schedulers that are stepped at other rates count in other units.
    if [each.position for each in ours] != [each.position for each in theirs]:
        return None
    for expected, found in zip(ours, theirs, strict=True):
        for name in sorted(expected.constants.keys() & found.constants.keys()):
            if (after := found.constants[name]) != (before := expected.constants[name]):
                return f"the scheduler's {name} is {after}, not {before}"
        rates = _until_it_rises_again(expected.rates)
        peak = max((rate for _, rate in rates), default=0.0)
        for (step, rate), (_, other) in zip(rates, found.rates, strict=False):
            if abs(other - rate) > _SHARE_OF_PEAK * peak:
                return f"at its step {step:,} the scheduler gives {other:.3g}, not {rate:.3g}"
    return None


def _until_it_rises_again(rates: list[tuple[int, float]]) -> list[tuple[int, float]]:
    """Return the rates up to the end of the first decay, past which a formula may mean nothing."""
    has_fallen = False
    for index in range(1, len(rates)):
        change = rates[index][1] - rates[index - 1][1]
        if rates[index][1] < 0 or (has_fallen and change > 0):
            return rates[:index]
        has_fallen |= change < 0
    return rates


def _other_rule(ours: list[Rule], theirs: list[Rule]) -> str | None:
    if ours == theirs:
        return None
    if [step.parameters for step in ours] != [step.parameters for step in theirs]:
        return "other parameters are stepped, or they are grouped under other hyperparameters"
    for expected, found in zip(ours, theirs, strict=True):
        if expected.rule != found.rule:
            return f"the optimizer is {found.rule}, not {expected.rule}"
        # Only shared keys count. A scheduler adds its own, and shows in the learning rate anyway.
        for key in sorted(expected.values.keys() & found.values.keys()):
            before = expected.values[key]
            after = found.values[key]
            if len(before) != len(after) or not np.allclose(before, after, rtol=1e-6, atol=0):
                return f"{key} is {_numbers(after)}, not {_numbers(before)}"
    return None


def _numbers(values: list[float]) -> str:
    return ", ".join(f"{value:.6g}" for value in values)


def clipping(case: Case) -> CheckResult:
    runs = case.compared
    ours = _limits(runs.baseline, runs.length)
    theirs = _limits(runs.candidate, runs.length)
    for number, (expected, found) in enumerate(zip(ours, theirs, strict=True), 1):
        if expected != found:
            return CheckResult(
                "fail",
                f"at update {number} the candidate has {found}, and the baseline {expected}",
                number,
            )
    if set(ours) == {"no clipping"}:
        return CheckResult("not_applicable", "neither side calls torch's clipping functions")
    return CheckResult("pass", f"both have {ours[0]}")


def _limits(audit: Audit, length: int) -> list[str]:
    return [
        ", ".join(f"{clip.kind.strip('_')} at {clip.limit:g}" for clip in update.clips)
        or "no clipping"
        for update in audit.ranks[0].updates[:length]
    ]
