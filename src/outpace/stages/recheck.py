"""The offline audit: derives every verdict of a finished run again, from its stored evidence."""

import math

from outpace.journal.records import Outcome
from outpace.journal.store import DamagedRecord, Run
from outpace.verify import checks, timing
from outpace.verify.verdict import Check, Verdict
from outpace.workloads.rulings import Ruling
from outpace.workloads.training.dossier import Archive, Judgement


def recheck(run: Run) -> tuple[int, list[str]]:
    """The number of verdicts derived, and each thing that does not hold."""
    problems = []
    for name, key in run.index():
        try:
            run.body(name, key)
        except DamagedRecord as error:
            problems.append(error.cause)
    if problems:
        return 0, problems
    archive, outcome, supported = Archive(run), run.require("outcome", Outcome), False
    for key in run.keys("judgement"):
        judgement = run.require("judgement", Judgement, key)
        try:
            case = archive.case(judgement.dossier)
        except DamagedRecord as error:
            problems.append(error.cause)
            continue
        verdict = checks.judge(case)
        if _essence(verdict) != _essence(judgement.verdict):
            said = f"{judgement.verdict.result}, and its evidence gives {verdict.result}"
            problems.append(f"The verdict on {key} does not follow from its evidence: it says {said}.")
        speedup = timing.interval([timing.pair_speedup(pair) for pair in case.pairs])
        supported |= _supports(verdict, speedup, outcome, is_baseline=key == "baseline")
    for key in run.keys("ruling"):
        ruling = run.require("ruling", Ruling, key)
        if _essence(verdict := ruling.case.verdict()) != _essence(ruling.verdict):
            problems.append(f"The verdict on {key} does not follow from its evidence, which gives {verdict.result}.")
        same_score = outcome.score in (None, ruling.case.score)
        supported |= same_score and _supports(verdict, ruling.case.speedup, outcome, is_baseline=key == "baseline")
    if not supported and not problems:
        problems.append("The reported result does not follow from any stored verdict and its timings.")
    return len(run.keys("judgement") + run.keys("ruling")), problems


def _statuses(found: list[Check]) -> set[tuple[str, str]]:
    return {(check.name, check.status) for check in found}


def _essence(verdict: Verdict | Outcome) -> object:
    return verdict.result, verdict.level, _statuses(verdict.checks)


def _supports(verdict: Verdict, speedup: timing.Speedup | None, outcome: Outcome, is_baseline: bool) -> bool:
    if is_baseline:  # "no gain found" claims nothing but that the baseline ran
        return not outcome.changes and not outcome.speedup and _statuses(outcome.checks) <= _statuses(verdict.checks)
    if outcome.speedup is None or speedup is None:
        return outcome.speedup is None and _essence(verdict) == _essence(outcome)
    numbers = all(math.isclose(value, getattr(speedup, name)) for name, value in outcome.speedup)
    return numbers and outcome.speed == speedup.speed and _essence(verdict) == _essence(outcome)
