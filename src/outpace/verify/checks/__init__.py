"""Private. The checks of a training job.

Each reads a `Case` and returns a status with its evidence in words.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from outpace.verify.case import Case
from outpace.verify.checks import (
    comparisons,
    evaluation,
    execution,
    finalist,
    late,
    numerics,
    saves,
    schedule,
    timed,
    workload,
)
from outpace.verify.verdict import Check, CheckResult, Level, Verdict, decide


@dataclass(frozen=True)
class TrainingCheck:
    """One check of training."""

    name: str
    """The check's name. Journals and the JSON output hold it, so it never changes."""
    layer: str
    function: Callable[[Case], CheckResult]
    since: int = 1
    """The first version of the rules that makes this check."""


CHECKS = [
    TrainingCheck("completes", "execution", execution.completes),
    TrainingCheck("finite", "execution", execution.finite),
    TrainingCheck("memory", "execution", execution.memory),
    TrainingCheck("work", "workload", workload.work),
    TrainingCheck("data", "workload", workload.data),
    TrainingCheck("model", "workload", workload.model),
    TrainingCheck("locked_files", "workload", workload.locked_files),
    TrainingCheck("updates", "schedule", schedule.updates),
    TrainingCheck("optimizer", "schedule", schedule.optimizer),
    TrainingCheck("clipping", "schedule", schedule.clipping),
    TrainingCheck("loss", "numerics", numerics.loss),
    TrainingCheck("gradients", "numerics", numerics.gradients),
    TrainingCheck("weights", "numerics", numerics.weights),
    TrainingCheck("precision", "numerics", numerics.precision),
    TrainingCheck("replicas", "numerics", numerics.replicas),
    TrainingCheck("evaluation", "numerics", evaluation.evaluation),
    TrainingCheck("saves", "numerics", saves.saves, since=3),
    TrainingCheck("late_updates", "numerics", late.late_updates, since=3),
    TrainingCheck("changed_code", "numerics", late.changed_code, since=3),
    TrainingCheck("clocks", "timing", timed.clocks),
    TrainingCheck("reproduces", "timing", timed.reproduces),
    TrainingCheck("resumes", "timing", finalist.resumes),
    TrainingCheck("user_tests", "timing", finalist.user_tests),
]
_OF_FIRST_WEIGHTS = (
    *("data", "model", "optimizer", "loss", "gradients", "weights"),
    *("evaluation", "saves", "late_updates", "resumes"),
)
_REDRAWN = (
    "cannot compare: the candidate's parameters have other shapes and other random first values, "
    "and do not pair up by their order. Create the baseline's parameters first, "
    "and join or split those"
)


def judge(case: Case) -> Verdict:
    """Make every check that the case's version of the rules has."""
    completed = execution.completes(case).status == "pass"
    redrawn = case.rules > 2 and case.real.redrawn
    checks = []
    for rule in CHECKS:
        if rule.since > case.rules:
            continue
        if completed or rule.function is execution.completes:
            finding = comparisons.finding(rule.function, case)
        else:
            finding = CheckResult("unchecked", "the candidate did not complete")
        if redrawn and finding.status == "fail" and rule.name in _OF_FIRST_WEIGHTS:
            finding = CheckResult("unchecked", _REDRAWN)
        checks.append(Check(name=rule.name, layer=rule.layer, **finding._asdict()))
    return decide(checks, _level(case) if completed else "rounding", case.terms.waived)


def _level(case: Case) -> Level:
    rehearsed = [case.rehearsed_runs.runs] if case.rehearsed_runs else []
    late_formats = [
        numerics.other_formats(replace(case, real=r)) for r in rehearsed if not r.lifted
    ]
    if numerics.other_formats(case) or any(late_formats):
        return "precision"
    return "bitwise" if all(map(numerics.is_bitwise, [case.real, *rehearsed])) else "rounding"
