"""What a job does only now and then: evaluating, saving and resuming. And the user's own tests.

These take launches of their own, so they run once, on the finalist. Where one cannot run, it blocks only a
change that touches what it covers.
"""

import numpy as np

from outpace.units import count
from outpace.verify import tolerance
from outpace.verify.case import Case, Runs, named_like
from outpace.verify.evidence import Audit, unpack
from outpace.verify.tolerance import FACTOR
from outpace.verify.verdict import Finding


def other_schedule(runs: Runs, kind: str) -> str | None:
    ours, theirs = (audit.ranks[0].schedule.get(kind, {}) for audit in (runs.baseline, runs.candidate))
    changed = [name for name in ours if name in theirs and ours[name] != theirs[name]]
    return f"{changed[0]} is {theirs[changed[0]]}, not {ours[changed[0]]}" if changed else None


def _windows(case: Case) -> list[tuple[Audit, Audit]]:
    """The baseline's and the candidate's runs, in the audit and in the rehearsal, where they are equally long."""
    windows = [(case.compared.baseline, case.compared.candidate)]
    if case.rehearsals:
        windows.append((case.rehearsals[0].early, case.rehearsals[1].early))
    return [(ours, theirs) for ours, theirs in windows if ours.length == theirs.length]


def fewer_saves(case: Case) -> str | None:
    if changed := other_schedule(case.real, "saving"):
        return f"checkpoints are saved at other times: {changed}"
    for window in _windows(case):
        ours, theirs = (sum(s.values for batch in audit.all_batches() for s in batch.saves) for audit in window)
        if theirs < 0.99 * ours:  # a checkpoint's small buffers and counters vary with the kernels in use
            return f"the candidate saves {count(theirs, 'value')} in checkpoints, and the baseline {ours:,}"
    return None


def evaluation(case: Case) -> Finding:
    if changed := other_schedule(case.real, "evaluation"):
        return Finding("fail", f"evaluation runs at other times: {changed}")
    if case.rehearsals and case.rehearsals[1].early.failure and not case.rehearsals[0].early.failure:
        return Finding("fail", f"when it evaluates and saves, the candidate {case.rehearsals[1].early.failure}")
    samples = results = 0
    drift = tolerance.whole_drift(case.compared)
    for ours, theirs in _windows(case):
        expected, found = (sum(batch.evaluated for batch in audit.all_batches()) for audit in (ours, theirs))
        if found < expected:
            return Finding("fail", f"the candidate evaluates {count(found, 'sample')}, and the baseline {expected:,}")
        samples += expected
        for index, (mine, other) in enumerate(zip(ours.all_batches(), theirs.all_batches(), strict=False)):
            if [call.shape for call in mine.evaluations] != [call.shape for call in other.evaluations]:
                continue  # batched otherwise, so the results do not line up
            allowed = FACTOR * drift[min(index // len(ours.ranks), len(drift) - 1)]
            for call, again in zip(mine.evaluations, other.evaluations, strict=True):
                if again.training_mode and not call.training_mode and ours.ranks[0].random_forward:
                    return Finding("fail", "the candidate evaluates in training mode, with dropout on")
                before, after = unpack(call.output), unpack(again.output)
                if np.linalg.norm(before[1:] - after[1:]) > allowed * np.linalg.norm(before[1:]):
                    number = index // len(ours.ranks) + 1
                    result = f"evaluation gives {after[0]:.6g}, not {before[0]:.6g}"
                    return Finding("fail", f"before update {number}, {result}", number)
                results += 1
    if not results:
        unseen = "no evaluation ran in the audited updates, and none was brought forward"
        detail = (
            "the candidate evaluates as many samples, but in batches that cannot be compared" if samples else unseen
        )
        return Finding("unchecked", detail, required=case.terms.touches_evaluation)
    return Finding("pass", f"both evaluate {count(samples, 'sample')}, with the same results")


def resumes(case: Case) -> Finding:
    ours, theirs = (rehearsal.resumed for rehearsal in case.rehearsals) if case.rehearsals else (None, None)
    if ours is None or not _resumed(case.real.baseline, ours):
        why = (
            "no run was resumed: Outpace had no way, or no time, to make the job save and resume"
            if ours is None
            else "the baseline did not resume from its checkpoint"
        )
        hint = "" if ours is None else "; give the words that make it resume as `resume` in outpace.yaml"
        return Finding("unchecked", why + hint, required=case.terms.touches_checkpoints)
    if theirs is None or theirs.failure:
        return Finding("fail", f"on resuming, the candidate {theirs.failure if theirs else 'has no checkpoint'}")
    theirs = named_like(ours, theirs)
    if ours.ranks[0].first_step != theirs.ranks[0].first_step:
        steps = f"step {theirs.ranks[0].first_step}, and the baseline from {ours.ranks[0].first_step}"
        return Finding("fail", f"the candidate resumes from {steps}")
    names, length = list(ours.ranks[0].parameters), min(ours.length, theirs.length)
    assert case.rehearsals is not None
    reached = min(case.rehearsals[0].early.length + length, case.rehearsed.length) - 1
    for noun, table in (("gradients", tolerance.gradients), ("weight updates", tolerance.weight_updates)):
        before, after = (table(audit.ranks[0], names, length) for audit in (ours, theirs))
        allowed = FACTOR * tolerance.whole_drift(case.rehearsed, table)[reached]
        if not np.linalg.norm(after - before) <= allowed * np.linalg.norm(before):
            return Finding("fail", f"after both sides resume from their own checkpoints, their {noun} differ")
    return Finding("pass", f"both resume from their own checkpoints, and agree for {count(length, 'update')}")


def _resumed(fresh: Audit, resumed: Audit) -> bool:
    return bool(resumed.length) and fresh.ranks[0].updates[0].initial != resumed.ranks[0].updates[0].initial


def user_tests(case: Case) -> Finding:
    if not case.terms.has_tests:
        return Finding("not_applicable", "outpace.yaml names no `tests`")
    if case.tests is None:
        return Finding("unchecked", "the tests were not run", required=False)
    if case.tests.baseline_failure:
        return Finding("unchecked", f"the tests fail on the baseline too: they {case.tests.baseline_failure}")
    if case.tests.candidate_failure:
        return Finding("fail", f"the tests pass on the baseline, but on the candidate {case.tests.candidate_failure}")
    return Finding("pass", "the tests pass on the candidate")
