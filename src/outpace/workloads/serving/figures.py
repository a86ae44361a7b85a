"""Turns a server's loads into the figures that the search and the report use."""

import statistics

from outpace.diagnose.diagnosis import Diagnosis
from outpace.errors import OutpaceError
from outpace.job.kinds import Serving
from outpace.journal.records import Measurement
from outpace.units import count, duration, size
from outpace.verify import goals, limits, timing
from outpace.verify.goals import Goal, shown
from outpace.verify.limits import LimitResult
from outpace.verify.loads import Load
from outpace.verify.serving import ServingCase

_UNITS = {"throughput": "a token", "ttft": "the first token", "tpot": "each further token"}


def of_load(wanted: Serving, load: Load, reference: Load) -> dict[Goal, float]:
    """Return the means, the objective, and each figure that has a limit."""
    names = [*goals.MEANS, wanted.objective, *wanted.limits]
    return {goal: load.figure(goal, reference) for goal in names}


def nearest_limit(wanted: Serving, figures: dict[Goal, float]) -> tuple[float | None, str]:
    """Return the largest share of a limit that the figures use, and that limit in words."""
    uses = [
        (goals.use(goal, figures[goal], limit), goals.against(goal, figures[goal], limit))
        for goal, limit in wanted.limits.items()
    ]
    return max(uses) if uses else (None, "")


def fewest_pairs(wanted: Serving, requests: int) -> int:
    """Return how many fresh pairs it takes to bound each percentile that has a limit."""
    most = max(timing.LOOKS)
    pairs = min(timing.LOOKS)
    for goal in wanted.limits:
        runs = limits.runs_needed(goal, requests)
        if runs is None:
            needed = limits.requests_needed(goal, most)
            raise OutpaceError(
                f"A limit on {goal} cannot be confirmed with {count(requests, 'request')}: its "
                f"interval takes {needed:,}, over at most {most} runs.",
                f"Give at least {-(-needed // most):,} requests, or limit a lower percentile.",
            )
        pairs = max(pairs, runs)
    return pairs


def add_to(diagnosis: Diagnosis, wanted: Serving, timed: Load, audit: Load) -> None:
    """Put the baseline's figures first among the diagnosis's facts, and say how it fares."""
    figures = diagnosis.figures = of_load(wanted, timed, audit)
    diagnosis.facts[:0] = [(goals.title(goal), shown(goal, figures[goal])) for goal in figures]
    diagnosis.limit_use, nearest = nearest_limit(wanted, figures)
    diagnosis.fewest_pairs = fewest_pairs(wanted, len(audit.answers))
    for goal in wanted.limits:
        needed = limits.runs_needed(goal, limits.independent_requests(goal, timed, audit))
        diagnosis.fewest_pairs = max(diagnosis.fewest_pairs, needed or 0)
        if needed is None:
            diagnosis.notes.append(
                f"The baseline's slow requests come in bursts, so there may be too few to bound "
                f"{goal}. Give more requests, or limit a lower percentile."
            )
    if wanted.limits:
        runs = count(diagnosis.fewest_pairs, "fresh pair")
        diagnosis.facts.append(("Limits", f"their intervals take {runs} or more"))
    if diagnosis.misses_a_limit:
        diagnosis.notes.append(f"The baseline itself missed a limit in its trial: {nearest}.")
    if not wanted.is_scheduled:
        return
    if wanted.objective == "throughput":
        diagnosis.notes.append(
            "The arrivals cap the throughput, so it gains only while the baseline falls behind."
        )
    elif timed.falls_behind:
        diagnosis.notes.append(
            "The baseline falls behind these arrivals, so its latency, and any gain over it, "
            "grows with the number of requests."
        )


def measurement(case: ServingCase) -> Measurement:
    """Return both sides' figures in the fresh pairs."""
    sides = [list(side) for side in zip(*case.pairs, strict=True)]

    def means(goal: Goal) -> tuple[float, float]:
        ours, theirs = (
            statistics.geometric_mean(load.figure(goal, case.baseline) for load in side)
            for side in sides
        )
        return ours, theirs

    rows = []
    results = []
    names = dict.fromkeys([*goals.MEANS, case.objective, *case.limits])
    for goal in names:
        before, after = (limits.measured(goal, side, case.baseline) for side in sides)
        if goal in case.limits and before and after:
            limit = case.limits[goal]
            results.append(LimitResult(name=goal, limit=limit, baseline=before, candidate=after))
            rows.append((goals.title(goal), before.described(goal), after.described(goal)))
        else:
            old, new = (shown(goal, figure) for figure in means(goal))
            rows.append((goals.title(goal), old, new))
    ours, theirs = (max(load.peak_bytes for load in side) for side in sides)
    old, new = (
        duration(statistics.median(load.startup_seconds for load in side)) for side in sides
    )
    rows += [("Start-up", old, new), ("Host memory", size(ours), size(theirs))]
    figures = means(case.objective)
    seconds = (1 / figures[0], 1 / figures[1]) if case.objective == "throughput" else figures
    quantity, *percentile = case.objective.split("_")
    unit = " at ".join([_UNITS[quantity], *percentile])
    found = Measurement.of_other_work(unit, case.speedups, seconds, (ours, theirs), rows)
    found.limits = results
    found.figures = {goal: means(goal) for goal in names}
    return found
