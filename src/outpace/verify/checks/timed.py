"""Checks that the timed runs can be trusted."""

from outpace.units import count, duration
from outpace.verify.case import Case, Runs
from outpace.verify.evidence import Pair, Turn
from outpace.verify.timing import NO_CHANGE
from outpace.verify.tolerance import first_sample_departure
from outpace.verify.verdict import CheckResult

_NOT_TIMED = CheckResult("not_applicable", "nothing was timed")
# The harness's clock also counts its two messages, which a busy machine can delay.
_CLOCK_SHARE = 0.1
_MESSAGE_SECONDS = 0.05
_FEWEST_TURNS_TO_SKIP_ONE = 3


def clocks(case: Case) -> CheckResult:
    replaced = {name for rank in case.real.candidate.ranks for name in rank.replaced_clocks}
    replaced |= {name for pair in case.pairs for name in pair.candidate.replaced_clocks}
    if new := sorted(replaced - set(case.real.baseline.ranks[0].replaced_clocks)):
        return CheckResult(
            "fail", f"the candidate replaces time.{new[0]}, so the times that it logs mean nothing"
        )
    return clocks_agree(case.pairs, case.rules)


def _without_a_late_message(turns: list[Turn]) -> list[Turn]:
    """Leave out the turn whose end the harness saw latest, as after a stall of the machine.

    A turn that the harness saw as too short always stays, since it could give a false speedup.
    """
    latest = max(turns, key=lambda turn: turn.seconds - turn.inside_seconds)
    if len(turns) < _FEWEST_TURNS_TO_SKIP_ONE or latest.seconds <= latest.inside_seconds:
        return turns
    return [turn for turn in turns if turn is not latest]


def clocks_agree(pairs: list[Pair], rules: int) -> CheckResult:
    """Check that the harness and the job measured about the same time, on each side."""
    if not pairs:
        return _NOT_TIMED
    gaps = []
    for side in ("baseline", "candidate"):
        turns = [turn for pair in pairs for turn in getattr(pair, side).turns]
        if rules > 2:
            turns = _without_a_late_message(turns)
        outside = sum(turn.seconds for turn in turns)
        inside = sum(turn.inside_seconds for turn in turns)
        if abs(outside - inside) > _CLOCK_SHARE * outside + _MESSAGE_SECONDS * len(turns):
            return CheckResult(
                "fail",
                f"the {side} took {duration(outside)} from outside, and {duration(inside)} inside",
            )
        gaps.append(abs(outside - inside) / outside)
    return CheckResult(
        "pass", f"the clocks outside and inside the job agree within {max(gaps):.1%}"
    )


def _less_work(runs: Runs) -> str | None:
    """Describe how the candidate does less work than the baseline, if it does.

    Timed runs are not steered, so a model that chooses its samples may meet shorter episodes.
    """
    for name, noun in (
        ("samples", "sample"),
        ("tokens", "token"),
        ("evaluated", "evaluated sample"),
    ):
        ours, theirs = (
            sum(getattr(b, name) for b in audit.all_batches())
            for audit in (runs.baseline, runs.candidate)
        )
        if theirs < (1 - NO_CHANGE) * ours:
            return (
                f"left to itself the candidate happens to choose {count(theirs, noun)}, "
                f"and the baseline {ours:,}"
            )
    return None


def reproduces(case: Case) -> CheckResult:
    """Check that each timed run computed the same sampled values as its side's audit."""
    if not case.pairs:
        return _NOT_TIMED
    runs = case.real
    as_run = case.as_run or runs
    for side, audit in (("baseline", as_run.baseline), ("candidate", as_run.candidate)):
        for pair in case.pairs:
            audited = audit.samples_by_process or [[*rank.updates] for rank in audit.ranks]
            for known, samples in zip(audited, getattr(pair, side).samples, strict=True):
                if number := first_sample_departure(known, samples, runs, case.rules):
                    detail = (
                        f"from update {number}, the {side} computes other values "
                        "when timed than when audited"
                    )
                    return CheckResult("fail", detail, number)
    if case.data_follows_weights and (less := _less_work(runs)):
        return CheckResult("unchecked", f"{less}, so the times are not of the same work")
    timed = count(2 * len(case.pairs), "timed run")
    return CheckResult("pass", f"sampled gradients and weights of {timed} match their audits")
