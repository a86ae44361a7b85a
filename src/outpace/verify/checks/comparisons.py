"""Makes a check on each set of runs: as the job runs by itself, steered, and lifted. It must hold on all of them."""

from collections.abc import Callable
from dataclasses import replace

from outpace.units import count
from outpace.verify.case import Case, Runs
from outpace.verify.checks import finalist, numerics, workload
from outpace.verify.evidence import Rehearsal
from outpace.verify.verdict import Finding

_ON_EACH = (workload.work, workload.data, numerics.loss, numerics.gradients, numerics.weights, finalist.evaluation)


def finding(check: Callable[[Case], Finding], case: Case) -> Finding:
    """Return the first failure, or else the pass with the tightest tolerances."""
    if check not in _ON_EACH:
        return check(case)
    if check is workload.work and (ended := _other_length(case)):
        return ended
    found = [check(each) for each in _cases(case)]
    failed = [each for each in found if each.status == "fail"]
    passed = [each for each in found if each.status == "pass"]
    return failed[0] if failed else (passed or found)[-1]


def first_to_refuse(case: Case) -> Runs | None:
    """Return the first set of runs whose tolerances the candidate is outside of."""
    for each in _cases(case):
        made = (*_ON_EACH, finalist.resumes) if each.rehearsals else _ON_EACH
        if any(check(each).status == "fail" for check in made):
            return each.compared
    return None


def _other_length(case: Case) -> Finding | None:
    for runs in case.comparisons[1:]:
        if (made := runs.candidate.length) != runs.baseline.length:
            lengths = f"the candidate makes {count(made, 'update')}, and the baseline {runs.baseline.length:,}"
            return Finding("fail", lengths + runs.conditions)
    return None


def _cases(case: Case) -> list[Case]:
    cases = []
    unused = case.rehearsals
    for runs in case.comparisons:
        is_last = runs is case.comparisons[-1]
        shared = _updates_before_they_part(case, runs) if case.data_follows_weights and not is_last else None
        rehearsals = None
        if shared is None and runs is case.rehearsed:
            rehearsals, unused = unused, None
        elif is_last and unused:
            rehearsals = unused[0], _without_results(unused[1])
        if shared != 0:
            cases.append(replace(case, chosen=runs if shared is None else runs.first(shared), rehearsals=rehearsals))
    return cases


def _without_results(rehearsal: Rehearsal) -> Rehearsal:
    """A model that chose other samples gives other results. Whether it evaluates, saves or fails still counts."""
    copy = rehearsal.model_copy(deep=True)
    for batch in copy.early.all_batches():
        batch.evaluations = []
    return copy


def _updates_before_they_part(case: Case, runs: Runs) -> int | None:
    """Once rounding has flipped one of the model's choices, two honest runs have nothing more in common.

    Return None if the sides do not part, or if rounding does not make the baseline part from itself.
    """
    rounded = replace(runs, perturbed=runs.baseline, candidate=runs.perturbed)
    if _updates_with_the_same_samples(replace(case, chosen=rounded, rehearsals=None)) is None:
        return None
    return _updates_with_the_same_samples(replace(case, chosen=runs, rehearsals=None))


def _updates_with_the_same_samples(case: Case) -> int | None:
    """Return None if all have them. What the model is asked without gradients, as in a rollout, counts too."""
    firsts = [workload.data(case).update, finalist.evaluation(case).update, _other_rollout(case.compared)]
    return min((number - 1 for number in firsts if number), default=None)


def _other_rollout(runs: Runs) -> int | None:
    for index in range(runs.length):
        ours, theirs = (sum(b.evaluated for b in audit.batches(index)) for audit in (runs.baseline, runs.candidate))
        if ours != theirs:
            return index + 1
    return None
