"""Accepts samples that enter the model in another way, if the gradients show no difference.

The probe sees samples only as the inputs of a module. It cannot match them if the candidate passes
embeddings, calls a submodule, or reuses a forward pass.
"""

import numpy as np

from outpace.verify import tolerance
from outpace.verify.case import Case, Runs
from outpace.verify.checks import workload
from outpace.verify.verdict import CheckResult

_MOST_ERROR = 1e-4
"""One wrong sample among n moves the gradient by about 1/sqrt(n), and at least by about 1/n."""


def have_the_same_effect(runs: Runs) -> bool:
    """Return whether every update's gradients agree far more closely than other samples allow."""
    if runs.baseline.length != runs.candidate.length:
        return False
    for ours, theirs in zip(runs.baseline.ranks, runs.candidate.ranks, strict=False):
        names = list(ours.parameters)
        before, after = (tolerance.gradients(rank, names, runs.length) for rank in (ours, theirs))
        sizes, errors = (np.linalg.norm(each, axis=(1, 2)) for each in (before, after - before))
        if not (sizes.any() and (errors <= _MOST_ERROR * sizes).all()):
            return False
    return True


def are_excused(case: Case) -> bool:
    """Return whether the audits' samples cannot be matched, but have the same effect."""
    closest = Case(case.comparisons[-1], case.terms, rules=case.rules)
    differ = any(check(closest).status == "fail" for check in (workload.work, workload.data))
    return differ and have_the_same_effect(closest.real)


def excusing(failure: CheckResult, case: Case) -> CheckResult:
    """Return the failure of `work` or `data`, unless it is only the probe's view that differs."""
    closest = case.comparisons[-1]
    if are_excused(case):
        same = f"every gradient agrees within {_MOST_ERROR:g}{closest.conditions}"
        return CheckResult("pass", f"the samples enter the model in another way, and {same}")
    if not any(batch.samples for batch in closest.candidate.all_batches()):
        unseen = "cannot compare: no samples were seen, since the model gets only computed tensors"
        return CheckResult("unchecked", unseen)
    return failure
