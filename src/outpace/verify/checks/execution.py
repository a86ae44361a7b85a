"""Checks that the candidate ran, with finite values and within the memory cap."""

import numpy as np

from outpace.units import count, size
from outpace.verify.case import Case
from outpace.verify.evidence import Audit, unpack
from outpace.verify.verdict import CheckResult


def completes(case: Case) -> CheckResult:
    for runs in (case.real, *case.comparisons):
        if runs.candidate.failure:
            return CheckResult("fail", f"the candidate {runs.candidate.failure}{runs.conditions}")
    sides = (
        (case.real.baseline, case.terms.baseline_files),
        (case.real.candidate, case.terms.candidate_files),
    )
    for audit, names in sides:
        for name in names:
            if audit.sources.get(name) is False:
                return CheckResult(
                    "fail", f"the job imported the original {name}, not the changed one"
                )
            if name.startswith(tuple(folder + "/" for folder in audit.installed_elsewhere)):
                return CheckResult(
                    "fail", f"the job imports an installed copy of {name}: use `pip install -e`"
                )
    return CheckResult("pass", f"ran {count(case.real.candidate.length, 'update')}")


def finite(case: Case) -> CheckResult:
    found = first_non_finite(case.real.candidate)
    return (
        CheckResult("fail", found)
        if found
        else CheckResult("pass", "every loss, gradient and weight is finite")
    )


def first_non_finite(audit: Audit) -> str | None:
    for index in range(audit.length):
        for update in (rank.updates[index] for rank in audit.ranks):
            if not np.isfinite(update.losses).all():
                return f"the loss is not finite at update {index + 1}"
            for kind, fingerprints in (("gradient", update.gradients), ("value", update.weights)):
                for name, packed in fingerprints.items():
                    if not np.isfinite(unpack(packed)[0]):
                        return f"the {kind} of {name} is not finite at update {index + 1}"
    return None


def memory(case: Case) -> CheckResult:
    peak = max(
        (pair.candidate.peak_bytes for pair in case.pairs), default=case.real.candidate.peak_bytes
    )
    return under_the_cap(peak, case.terms.memory_cap_bytes)


def under_the_cap(peak: int, cap: int | None) -> CheckResult:
    if cap is None:
        return CheckResult("not_applicable", f"no cap was set; the peak is {size(peak)}")
    return CheckResult(
        "pass" if peak <= cap else "fail", f"the peak is {size(peak)}, against a cap of {size(cap)}"
    )
