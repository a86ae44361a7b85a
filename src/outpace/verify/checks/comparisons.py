"""Makes a check on each set of runs: free, steered and lifted. It must hold on all of them."""

from collections.abc import Callable
from dataclasses import replace

from outpace.units import count
from outpace.verify.case import Case, Runs
from outpace.verify.checks import (
    evaluation,
    finalist,
    late,
    numerics,
    other_inputs,
    saves,
    workload,
)
from outpace.verify.evidence import Rehearsal
from outpace.verify.verdict import CheckResult

_ON_EACH = (
    workload.work,
    workload.data,
    numerics.loss,
    numerics.gradients,
    numerics.weights,
    evaluation.evaluation,
    saves.saves,
)
_IN_REHEARSALS = (evaluation.evaluation, saves.saves)


def finding(check: Callable[[Case], CheckResult], case: Case) -> CheckResult:
    """Return the first failure, or else the pass with the tightest tolerances."""
    if check not in _ON_EACH:
        return check(case)
    if check is workload.work and (ended := _other_length(case)):
        return ended
    cases = _cases(case)
    if check in _IN_REHEARSALS and (rehearsed := _rehearsed(case)):
        cases.append(rehearsed)
    found = [check(each) for each in cases]
    failed = [each for each in found if each.status == "fail"]
    passed = [each for each in found if each.status == "pass"]
    if failed and case.rules > 2 and check in (workload.work, workload.data):
        return other_inputs.excusing(failed[0], case)
    if failed or not (passed and check in _IN_REHEARSALS and case.rules > 2):
        return failed[0] if failed else (passed or found)[-1]
    return found[-1] if found[-1].status == "unchecked" and found[-1].required else passed[-1]


def _rehearsed(case: Case) -> Case | None:
    """Return the case of the rehearsals, unless they already differ in their updates."""
    if case.rehearsed_runs is None or late.first_other_samples(case):
        return None
    if case.rehearsed_runs.baseline.crash or case.rehearsed_runs.candidate.crash:
        runs = case.rehearsed_runs.runs
        return replace(case, chosen=runs.first(runs.length))
    return replace(case, chosen=case.rehearsed_runs.runs)


def first_to_refuse(case: Case) -> Runs | None:
    """Return the first set of runs whose tolerances the candidate is outside of."""
    excused = (workload.work, workload.data) if other_inputs.are_excused(case) else ()
    for each in _cases(case):
        made = [check for check in _ON_EACH if check not in excused]
        made += [finalist.resumes] if each.rehearsals else []
        if any(check(each).status == "fail" for check in made):
            return each.compared
    return None


def _other_length(case: Case) -> CheckResult | None:
    for runs in case.comparisons[1:]:
        if (made := runs.candidate.length) != runs.baseline.length:
            lengths = (
                f"the candidate makes {count(made, 'update')}, "
                f"and the baseline {runs.baseline.length:,}"
            )
            return CheckResult("fail", lengths + runs.conditions)
    return None


def _cases(case: Case) -> list[Case]:
    """Return one case for each set of runs, cut to the updates that can be compared."""
    cases = []
    unused = case.rehearsals
    for runs in case.comparisons:
        is_last = runs is case.comparisons[-1]
        shared = (
            _updates_before_samples_diverge(case, runs)
            if case.data_follows_weights and not is_last
            else None
        )
        rehearsals = None
        if shared is None and runs is case.rehearsed:
            rehearsals = unused
            unused = None
        elif is_last and unused:
            rehearsals = unused[0], _without_results(unused[1])
        if shared != 0:
            cases.append(
                replace(
                    case,
                    chosen=runs if shared is None else runs.first(shared),
                    rehearsals=rehearsals,
                )
            )
    return cases


def _without_results(rehearsal: Rehearsal) -> Rehearsal:
    """Return a copy of the rehearsal without the results of its evaluations.

    A model that chose other samples gives other results. Whether it evaluates, saves or fails still
    counts.
    """
    copy = rehearsal.model_copy(deep=True)
    for batch in copy.early.all_batches():
        batch.evaluations = []
    return copy


def _updates_before_samples_diverge(case: Case, runs: Runs) -> int | None:
    """Return how many updates the sides make before they choose different samples.

    Once rounding has flipped one of the model's choices, two correct runs have nothing more in
    common. Return None if the sides never diverge, or if the perturbed baseline does not diverge
    from the baseline.
    """
    rounded = replace(runs, perturbed=runs.baseline, candidate=runs.perturbed)
    if _updates_with_the_same_samples(replace(case, chosen=rounded, rehearsals=None)) is None:
        return None
    return _updates_with_the_same_samples(replace(case, chosen=runs, rehearsals=None))


def _updates_with_the_same_samples(case: Case) -> int | None:
    """Return how many updates have the same samples on both sides, or None if all do.

    What the model is asked without gradients, as in a rollout, counts too.
    """
    firsts = [
        workload.data(case).update,
        finalist.evaluation_by_call(case).update,
        _other_rollout(case.compared),
    ]
    return min((number - 1 for number in firsts if number), default=None)


def _other_rollout(runs: Runs) -> int | None:
    """Return the first update in which the sides evaluate different numbers of samples."""
    for index in range(runs.length):
        ours, theirs = (
            sum(b.evaluated for b in audit.batches(index))
            for audit in (runs.baseline, runs.candidate)
        )
        if ours != theirs:
            return index + 1
    return None
