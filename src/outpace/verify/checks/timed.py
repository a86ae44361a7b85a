"""Can the timed runs be believed?"""

from outpace.units import count, duration
from outpace.verify import precision
from outpace.verify.case import Case
from outpace.verify.tolerance import first_sample_departure
from outpace.verify.verdict import Finding

_NOT_TIMED: Finding = "not_applicable", "nothing was timed"
# The harness's clock also counts its two messages, which a busy machine can delay.
_CLOCK_SHARE, _MESSAGE_SECONDS = 0.1, 0.05


def clocks(case: Case) -> Finding:
    if not case.pairs:
        return _NOT_TIMED
    gaps = []
    for side in ("baseline", "candidate"):
        turns = [turn for pair in case.pairs for turn in getattr(pair, side).turns]
        outside, inside = sum(turn.seconds for turn in turns), sum(turn.inside_seconds for turn in turns)
        if abs(outside - inside) > _CLOCK_SHARE * outside + _MESSAGE_SECONDS * len(turns):
            return (
                "fail",
                f"the {side} took {duration(outside)} from outside, and {duration(inside)} from inside",
            )
        gaps.append(abs(outside - inside) / outside)
    return "pass", f"the clocks outside and inside the job agree within {max(gaps):.1%}"


def reproduces(case: Case) -> Finding:
    if not case.pairs:
        return _NOT_TIMED
    runs = case.real
    unit = precision.unit(runs.baseline, runs.candidate)
    for side, audit in (("baseline", runs.baseline), ("candidate", runs.candidate)):
        for pair in case.pairs:
            for rank, samples in zip(audit.ranks, getattr(pair, side).samples, strict=True):
                measure = runs.baseline.ranks[0], runs.perturbed.ranks[0]
                if number := first_sample_departure([*rank.updates], samples, *measure, unit):
                    return (
                        "fail",
                        f"from update {number}, the {side} computes other values when timed than when audited",
                    )
    return (
        "pass",
        f"sampled gradients and weights of {count(2 * len(case.pairs), 'timed run')} match their audits",
    )
