"""What a steered audit needs to know from the audits of the job as it runs by itself."""

import math
from collections import defaultdict

import numpy as np

from outpace.probe.models.shapes import BY_VALUE
from outpace.verify.case import Case, Runs, Terms
from outpace.verify.checks import workload
from outpace.verify.evidence import Audit, Rank, unpack


def gradient_sizes(baseline: Audit, candidate: Audit) -> dict[str, float] | None:
    """Return the median size of the baseline's first gradients, for each parameter shape.

    Return None if a side cannot be steered. A size is a root mean square. Shapes with a sparse
    gradient on either side are left out, so that neither side's is replaced.
    """
    ranks = [*baseline.ranks, *candidate.ranks]
    if not all(rank.steerable for rank in ranks):
        return None
    found: dict[str, list[float]] = defaultdict(list)
    for rank in baseline.ranks:
        for name, parameter in rank.parameters.items():
            norms = (
                unpack(update.gradients[name])[0]
                for update in rank.updates
                if name in update.gradients
            )
            if first := next((norm for norm in norms if norm > 0), None):
                found[_shape(rank, name)].append(first / math.sqrt(math.prod(parameter.shape)))
    sparse = {shape for rank in ranks for shape in rank.sparse_shapes}
    sizes = {shape: float(np.median(each)) for shape, each in found.items() if shape not in sparse}
    share = _share_that_is_not_clipped(baseline.ranks[0], sizes)
    return {shape: float(f"{share * size:.3g}") for shape, size in sizes.items()} or None


def _shape(rank: Rank, name: str) -> str:
    return BY_VALUE if name in rank.by_value else str(rank.parameters[name].shape)


def _share_that_is_not_clipped(rank: Rank, sizes: dict[str, float]) -> float:
    """Return the factor that keeps the seeded gradients' norm within half the clipping limit.

    DeepSpeed clips inside its step, and so after the steering. Half the limit is never clipped.
    """
    limits = [
        clip.limit
        for clip in rank.updates[0].clips
        if clip.kind == "clip_grad_norm_" and clip.limit > 0
    ]
    squares = [
        math.prod(parameter.shape) * sizes.get(_shape(rank, name), 0.0) ** 2
        for name, parameter in rank.parameters.items()
        if parameter.trainable
    ]
    norm = math.sqrt(sum(squares))
    return min(1.0, min(limits) / 2 / norm) if limits and norm else 1.0


def have_the_same_data(first: Audit, second: Audit) -> bool:
    return workload.data(Case(Runs(first, first, second), Terms())).status != "fail"
