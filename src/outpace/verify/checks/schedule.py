"""Are the same updates made, by the same rule?"""

import numpy as np

from outpace.units import count
from outpace.verify import precision
from outpace.verify.case import Case
from outpace.verify.evidence import Array, Audit, Rule
from outpace.verify.tolerance import FACTOR, envelope, gradients, ratio
from outpace.verify.verdict import Finding


def updates(case: Case) -> Finding:
    baseline, candidate = case.real.baseline, case.real.candidate
    if candidate.length < baseline.length:
        return (
            "fail",
            f"the candidate ends after {count(candidate.length, 'update')}, and the baseline goes on",
        )
    ours, theirs = baseline.ranks[0].first_step, candidate.ranks[0].first_step
    if ours != theirs:
        return "fail", f"the candidate starts from step {theirs:,}, and the baseline from {ours:,}"
    return "pass", f"both make {count(baseline.length, 'update')}, starting from step {ours:,}"


def optimizer(case: Case) -> Finding:
    runs = case.real
    pairs = zip(runs.baseline.ranks[0].updates, runs.candidate.ranks[0].updates, strict=False)
    for number, (ours, theirs) in enumerate(pairs, 1):
        if difference := _other_rule(ours.steps, theirs.steps):
            return "fail", f"at update {number}, {difference}"
    rules = sorted({step.rule for update in runs.baseline.ranks[0].updates for step in update.steps})
    if rules == ["_Marked"]:
        return "not_applicable", "the job has no optimizer object; `weights` checks its updates"
    return "pass", f"{', '.join(rules)} with the same hyperparameters and learning rates"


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
            return "fail", f"at update {number} the candidate has {found}, and the baseline {expected}"
    norms = [_norms(audit, runs.length) for audit in (runs.baseline, runs.perturbed, runs.candidate)]
    if set(ours) == {"no clipping"}:
        return "not_applicable", "neither side calls torch's clipping functions"
    unit = precision.unit(runs.baseline, runs.candidate)
    allowed = FACTOR * np.maximum(envelope(np.abs(norms[1] - norms[0])), _gradient_drift(case) * norms[0])
    departed = np.abs(norms[2] - norms[0]) > np.maximum(allowed, FACTOR * unit * norms[0])
    if departed.any():
        index = int(departed.argmax())
        return "fail", (
            f"at update {index + 1} the gradient norm before clipping is {norms[2][index]:.6g}, "
            f"not {norms[0][index]:.6g}"
        )
    return "pass", "the same limit, and the same gradient norms before clipping"


def _limits(audit: Audit, length: int) -> list[str]:
    return [
        ", ".join(f"{clip.kind.strip('_')} at {clip.limit:g}" for clip in update.clips) or "no clipping"
        for update in audit.ranks[0].updates[:length]
    ]


def _norms(audit: Audit, length: int) -> Array:
    clips = [update.clips for update in audit.ranks[0].updates[:length]]
    return np.nan_to_num([sum(clip.norm or 0.0 for clip in found) for found in clips], nan=0.0, posinf=0.0)


def _gradient_drift(case: Case) -> Array:
    """One norm's drift can be small by luck. The whole gradient's cannot, and bounds it."""
    runs = case.compared
    names = list(runs.baseline.ranks[0].parameters)
    ours, moved = (gradients(audit.ranks[0], names, runs.length) for audit in (runs.baseline, runs.perturbed))
    return envelope(ratio(np.linalg.norm(moved - ours, axis=(1, 2)), np.linalg.norm(ours, axis=(1, 2))))
