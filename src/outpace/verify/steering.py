"""What a steered audit needs to know from the audits of the job as it runs by itself."""

import math
from collections import defaultdict

import numpy as np

from outpace.verify.case import Case, Runs, Terms
from outpace.verify.checks import workload
from outpace.verify.evidence import Audit, unpack


def gradient_sizes(baseline: Audit, candidate: Audit) -> dict[str, float] | None:
    """Return the usual size of the baseline's first gradients for each shape, or None if a side cannot be steered.

    A size is a root mean square. A sparse gradient is left as it is, and so is its dense twin on the other side.
    """
    ranks = [*baseline.ranks, *candidate.ranks]
    if not all(rank.steerable for rank in ranks):
        return None
    found: dict[str, list[float]] = defaultdict(list)
    for rank in baseline.ranks:
        for name, parameter in rank.parameters.items():
            norms = (unpack(update.gradients[name])[0] for update in rank.updates if name in update.gradients)
            if first := next((norm for norm in norms if norm > 0), None):
                found[str(parameter.shape)].append(first / math.sqrt(math.prod(parameter.shape)))
    sparse = {shape for rank in ranks for shape in rank.sparse_shapes}
    return {shape: float(f"{np.median(sizes):.3g}") for shape, sizes in found.items() if shape not in sparse} or None


def have_the_same_data(first: Audit, second: Audit) -> bool:
    return workload.data(Case(Runs(first, first, second), Terms())).status != "fail"
