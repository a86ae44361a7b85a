"""The offline audit: derives every verdict of a finished run again, from its stored evidence."""

import math

from outpace.journal import tables
from outpace.journal.records import Outcome
from outpace.journal.store import DamagedRecord, Run
from outpace.verify.verdict import Check, Verdict
from outpace.workloads.verdicts import Rederived
from outpace.workloads.workload import class_of


def recheck(run: Run) -> tuple[int, list[str]]:
    """Return the number of verdicts that were derived again, and a sentence for each problem."""
    problems = [error.cause for error in run.damaged()]
    if problems:
        return 0, problems
    outcome = run.require(tables.OUTCOME)
    try:
        verdicts = list(class_of(run.require(tables.SETUP).job).rederive(run))
    except DamagedRecord as error:
        return 0, [error.cause]
    for each in verdicts:
        if _comparable(each.derived) != _comparable(each.stored):
            said = f"{each.stored.result}, and its evidence gives {each.derived.result}"
            problems.append(
                f"The verdict on {each.key} does not follow from its evidence: it says {said}."
            )
    if not problems and not any(_supports(each, outcome) for each in verdicts):
        problems.append(
            "The reported result does not follow from any stored verdict and its timings."
        )
    return len(verdicts), problems


def _statuses(found: list[Check]) -> set[tuple[str, str]]:
    return {(check.name, check.status) for check in found}


def _comparable(verdict: Verdict | Outcome) -> object:
    return verdict.result, verdict.level, _statuses(verdict.checks)


def _supports(rederived: Rederived, outcome: Outcome) -> bool:
    """Return whether the reported outcome follows from this verdict and its timings."""
    verdict = rederived.derived
    speedup = rederived.speedup
    if outcome.score not in (None, rederived.score):
        return False
    if rederived.key == tables.BASELINE:  # "no gain found" claims nothing but that the baseline ran
        return (
            not outcome.changes
            and not outcome.speedup
            and _statuses(outcome.checks) <= _statuses(verdict.checks)
        )
    if outcome.speedup is None or speedup is None:
        return outcome.speedup is None and _comparable(verdict) == _comparable(outcome)
    numbers = all(math.isclose(value, getattr(speedup, name)) for name, value in outcome.speedup)
    return (
        numbers and outcome.speed == speedup.speed and _comparable(verdict) == _comparable(outcome)
    )
