"""Private. Every check reads a `Case` and gives a status with its evidence in words."""

from collections.abc import Callable

from outpace.verify import precision
from outpace.verify.case import Case
from outpace.verify.checks import execution, numerics, schedule, timed, workload
from outpace.verify.verdict import Check, Finding, Level, Verdict, decide

LAYERS: dict[str, tuple[Callable[[Case], Finding], ...]] = {
    "execution": (execution.completes, execution.finite, execution.memory),
    "workload": (workload.work, workload.data, workload.model, workload.locked_files),
    "schedule": (schedule.updates, schedule.optimizer, schedule.clipping),
    "numerics": (
        numerics.loss,
        numerics.gradients,
        numerics.weights,
        numerics.precision,
        numerics.replicas,
        numerics.evaluation,
    ),
    "timing": (timed.clocks, timed.reproduces),
}
NAMES = [check.__name__ for checks in LAYERS.values() for check in checks]


def judge(case: Case) -> Verdict:
    completed = execution.completes(case)[0] == "pass"
    checks = []
    for layer, functions in LAYERS.items():
        for check in functions:
            runs = completed or check is execution.completes
            status, detail = check(case) if runs else ("unchecked", "the candidate did not complete")
            checks.append(Check(name=check.__name__, layer=layer, status=status, detail=detail))
    return decide(checks, _level(case) if completed else "rounding", case.terms.waived)


def _level(case: Case) -> Level:
    if precision.census(case.real.baseline) != precision.census(case.real.candidate):
        return "precision"
    return "bitwise" if numerics.is_bitwise(case.real) else "rounding"


def drew_other_masks(case: Case) -> bool:
    """Whether the forward pass shows that the random stream moved.

    An equal first loss with other gradients is a real fault, such as recomputing with a fresh mask, and
    comparing without random masks would hide it.
    """
    runs = case.real
    if not runs.length or not any(rank.random_forward for rank in runs.baseline.ranks):
        return False
    ours, theirs = runs.baseline.losses()[0], runs.candidate.losses()[0]
    return bool(abs(ours - theirs) > 1e-6 * abs(ours))
