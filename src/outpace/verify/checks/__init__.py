"""Private. Every check reads a `Case` and gives a status with its evidence in words."""

from collections.abc import Callable

from outpace.verify.case import Case
from outpace.verify.checks import comparisons, execution, finalist, numerics, schedule, timed, workload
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
        finalist.evaluation,
    ),
    "timing": (timed.clocks, timed.reproduces, finalist.resumes, finalist.user_tests),
}
NAMES = [check.__name__ for checks in LAYERS.values() for check in checks]
NAMES += [
    "outputs",
    "answers",
    "held_back",
    "trainer_logprobs",
    "score",
    "seeds",
    "fresh_work",
]  # of other kinds, which may be unchecked


def judge(case: Case) -> Verdict:
    completed = execution.completes(case).status == "pass"
    checks = []
    for layer, functions in LAYERS.items():
        for check in functions:
            runs = completed or check is execution.completes
            finding = (
                comparisons.finding(check, case) if runs else Finding("unchecked", "the candidate did not complete")
            )
            checks.append(Check(name=check.__name__, layer=layer, **finding._asdict()))
    return decide(checks, _level(case) if completed else "rounding", case.terms.waived)


def _level(case: Case) -> Level:
    if numerics.other_formats(case):
        return "precision"
    return "bitwise" if numerics.is_bitwise(case.real) else "rounding"
