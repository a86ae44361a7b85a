"""What a steered audit needs to know from the audits of the job as it runs by itself."""

import math
from collections import defaultdict

import numpy as np

from outpace.verify.case import Case, Runs, Terms
from outpace.verify.checks import workload
from outpace.verify.evidence import Audit, Rank, unpack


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
    sizes = {shape: float(np.median(each)) for shape, each in found.items() if shape not in sparse}
    share = _share_that_is_not_clipped(baseline.ranks[0], sizes)
    return {shape: float(f"{share * size:.3g}") for shape, size in sizes.items()} or None


def _share_that_is_not_clipped(rank: Rank, sizes: dict[str, float]) -> float:
    """DeepSpeed clips inside its step, and so after the steering. Half the limit is never clipped."""
    limits = [clip.limit for clip in rank.updates[0].clips if clip.kind == "clip_grad_norm_" and clip.limit > 0]
    shapes = [parameter.shape for parameter in rank.parameters.values() if parameter.trainable]
    norm = math.sqrt(sum(math.prod(shape) * sizes.get(str(shape), 0.0) ** 2 for shape in shapes))
    return min(1.0, min(limits) / 2 / norm) if limits and norm else 1.0


def have_the_same_data(first: Audit, second: Audit) -> bool:
    return workload.data(Case(Runs(first, first, second), Terms())).status != "fail"
