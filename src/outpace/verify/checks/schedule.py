"""Are the same updates made, by the same rule?"""

import numpy as np

from outpace.units import count
from outpace.verify.case import Case
from outpace.verify.checks import finalist
from outpace.verify.evidence import Audit, Rule
from outpace.verify.verdict import Finding


def updates(case: Case) -> Finding:
    baseline, candidate = case.real.baseline, case.real.candidate
    if candidate.length < baseline.length:
        return Finding(
            "fail",
            f"the candidate ends after {count(candidate.length, 'update')}, and the baseline goes on",
            candidate.length + 1,
        )
    if candidate.length > baseline.length:
        return Finding("fail", f"the baseline ends after {count(baseline.length, 'update')}, and the candidate goes on")
    if changed := finalist.other_schedule(case.real, "length"):
        return Finding("fail", f"the run has another length: {changed}")
    ours, theirs = baseline.ranks[0].first_step, candidate.ranks[0].first_step
    if ours != theirs:
        return Finding("fail", f"the candidate starts from step {theirs:,}, and the baseline from {ours:,}")
    return Finding("pass", f"both make {count(baseline.length, 'update')}, starting from step {ours:,}")


def optimizer(case: Case) -> Finding:
    runs = case.real
    pairs = zip(runs.baseline.ranks[0].updates, runs.candidate.ranks[0].updates, strict=False)
    for number, (ours, theirs) in enumerate(pairs, 1):
        if difference := _other_rule(ours.steps, theirs.steps):
            return Finding("fail", f"at update {number}, {difference}", number)
    rules = sorted({step.rule for update in runs.baseline.ranks[0].updates for step in update.steps})
    if rules == ["_Marked"]:
        return Finding("not_applicable", "the job has no optimizer object; `weights` checks its updates")
    return Finding("pass", f"{', '.join(rules)} with the same hyperparameters and learning rates")


def _other_rule(ours: list[Rule], theirs: list[Rule]) -> str | None:
    if [step.parameters for step in ours] != [step.parameters for step in theirs]:
        return "other parameters are stepped, or they are grouped under other hyperparameters"
    for expected, found in zip(ours, theirs, strict=True):
        if expected.rule != found.rule:
            return f"the optimizer is {found.rule}, not {expected.rule}"
        # A scheduler leaves keys of its own in the group; what it does shows in the learning rate.
        for key in sorted(expected.values.keys() & found.values.keys()):
            before, after = expected.values[key], found.values[key]
            if len(before) != len(after) or not np.allclose(before, after, rtol=1e-6, atol=0):
                return f"{key} is {_numbers(after)}, not {_numbers(before)}"
    return None


def _numbers(values: list[float]) -> str:
    return ", ".join(f"{value:.6g}" for value in values)


def clipping(case: Case) -> Finding:
    runs = case.compared
    ours, theirs = _limits(runs.baseline, runs.length), _limits(runs.candidate, runs.length)
    for number, (expected, found) in enumerate(zip(ours, theirs, strict=True), 1):
        if expected != found:
            return Finding("fail", f"at update {number} the candidate has {found}, and the baseline {expected}", number)
    if set(ours) == {"no clipping"}:
        return Finding("not_applicable", "neither side calls torch's clipping functions")
    return Finding("pass", f"both have {ours[0]}")


def _limits(audit: Audit, length: int) -> list[str]:
    return [
        ", ".join(f"{clip.kind.strip('_')} at {clip.limit:g}" for clip in update.clips) or "no clipping"
        for update in audit.ranks[0].updates[:length]
    ]
