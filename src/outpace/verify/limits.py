"""Confidence intervals of a server's figures, and whether they lie within the user's limits."""

import itertools
import math

import numpy as np
from pydantic import BaseModel
from scipy.special import bdtr

from outpace.units import count
from outpace.verify import goals, timing
from outpace.verify.goals import Goal, shown
from outpace.verify.loads import Load, percentile
from outpace.verify.verdict import CheckResult

_PLANNED_ERROR = 0.05
_SLOW_SHARE = 0.9
_CLEAR_MISS = 1.5
"""How far over a limit an audit must be to fail it, since log-probabilities slow a server."""


class Figure(BaseModel):
    """One figure of a server in fresh runs, with its 95% interval."""

    estimate: float
    low: float
    high: float | None
    """None if there were too few requests to bound this percentile."""
    runs: int
    requests: int
    burst: float = 1.0
    """How many requests count as one, since slow ones come together."""

    def described(self, goal: Goal) -> str:
        if self.high is None:
            return f"{shown(goal, self.estimate)} (too few requests for an upper end)"
        if goal == "throughput":
            return f"{shown(goal, self.estimate)} ({self.low:,.1f} to {self.high:,.1f})"
        low, high = (shown(goal, end) for end in (self.low, self.high))
        return f"{shown(goal, self.estimate)} ({low} to {high})"

    def misses(self, goal: Goal, limit: float) -> bool:
        """Return whether the estimate is beyond the limit."""
        return goals.use(goal, self.estimate, limit) > 1

    def holds(self, goal: Goal, limit: float) -> bool:
        """Return whether the whole interval is within the limit."""
        end = self.low if goal == "throughput" else self.high
        return end is not None and goals.use(goal, end, limit) <= 1


class LimitResult(BaseModel):
    """A limit, with both sides' figures in the fresh pairs."""

    name: str
    limit: float
    baseline: Figure
    candidate: Figure

    @property
    def is_restored(self) -> bool:
        """Whether the baseline misses the limit, and the candidate holds it."""
        return self.baseline.misses(self.name, self.limit) and self.candidate.holds(
            self.name, self.limit
        )


def measured(
    goal: Goal, loads: list[Load], reference: Load, planned: int | None = None
) -> Figure | None:
    """Return the goal's figure in these fresh runs, or None if there are too few runs.

    The interval is read at the same looks as a speedup's, or at the `planned` number of runs.

    A percentile gets the wider of two intervals at each end. That from the order of all the
    requests' latencies covers a tail that was rarely seen. That from the scatter between runs
    covers what slows a whole run.
    """
    looks = {planned: _PLANNED_ERROR} if planned else timing.LOOKS
    runs = max((look for look in looks if look <= len(loads)), default=0)
    loads = loads[:runs]
    logs = [math.log(load.figure(goal, reference)) for load in loads]
    if not (found := timing.mean_interval(logs, planned)):
        return None
    estimate, low, high = map(math.exp, found)
    share = goals.quantile(goal)
    if share is None:
        requests = sum(len(load.answers) for load in loads)
        return Figure(estimate=estimate, low=low, high=high, runs=runs, requests=requests)
    each_run = [load.latencies(goal, reference) for load in loads]
    seconds = sorted(itertools.chain(*each_run))
    pooled = percentile(seconds, share)
    # Fixed arrivals repeat their bursts in every run. Random ones may have worse bursts to come.
    burst = _burst_size(each_run, share) if loads[0].arrives_at_random else 1.0
    least, most = _from_the_order(_thinned(seconds, burst), share, looks[runs])
    return Figure(
        estimate=pooled,
        low=min(least, pooled * low / estimate),
        high=None if most is None else max(most, pooled * high / estimate),
        runs=runs,
        requests=len(seconds),
        burst=burst,
    )


def independent_requests(goal: Goal, load: Load, reference: Load) -> float:
    """Return how many of a run's requests count towards the goal's interval."""
    share = goals.quantile(goal)
    if not (share and load.arrives_at_random):
        return len(reference.answers)
    return len(reference.answers) / _burst_size([load.latencies(goal, reference)], share)


def _burst_size(each_run: list[list[float]], share: float) -> float:
    """Return the mean length of the streak of slow requests that a slow request is in.

    The slowest tenth counts as slow if the percentile leaves fewer, which would be too few to tell.
    """
    threshold = percentile(list(itertools.chain(*each_run)), min(share, _SLOW_SHARE))
    streaks = [
        len(list(streak))
        for seconds in each_run
        for is_slow, streak in itertools.groupby(each > threshold for each in seconds)
        if is_slow
    ]
    return sum(length**2 for length in streaks) / sum(streaks) if streaks else 1.0


def _thinned(seconds: list[float], burst: float) -> list[float]:
    """Return one of every `burst` of these sorted values, evenly spread and with the largest."""
    indexes = np.linspace(len(seconds) - 1, 0, int(len(seconds) / burst))
    return [seconds[round(index)] for index in indexes[::-1]]


def _from_the_order(seconds: list[float], share: float, error: float) -> tuple[float, float | None]:
    """Return the two of these sorted values between which the percentile lies.

    The number of values below the true percentile is binomial, whatever their distribution.
    """
    at_most = bdtr(np.arange(len(seconds)), len(seconds), share)
    lower = int(np.sum(at_most <= error / 2)) - 1
    upper = int(np.sum(at_most < 1 - error / 2))
    return seconds[lower] if lower >= 0 else 0.0, seconds[upper] if upper < len(seconds) else None


def requests_needed(goal: Goal, runs: int) -> int:
    """Return the fewest requests, over all these runs, that give the goal an upper end.

    With fewer, all of them are too likely to fall below the percentile.
    """
    share = goals.quantile(goal)
    return math.ceil(math.log(timing.LOOKS[runs] / 2) / math.log(share)) if share else runs


def runs_needed(goal: Goal, requests: float) -> int | None:
    """Return the fewest runs of so many requests that give an upper end, or None if none do."""
    enough = (runs for runs in timing.LOOKS if runs * requests >= requests_needed(goal, runs))
    return next(enough, None)


def in_fresh_runs(limits: dict[Goal, float], loads: list[Load], reference: Load) -> CheckResult:
    """Pass if each interval lies within its limit, and fail if an estimate lies beyond one.

    A mean whose interval alone crosses its limit is reported, and does not block the verdict.
    """
    said = []
    open_questions = {}
    for goal, limit in limits.items():
        figure = measured(goal, loads, reference)
        if figure is None:
            return CheckResult("unchecked", f"an interval takes {min(timing.LOOKS)} fresh runs")
        sentence = (
            f"{goal} is {figure.described(goal)} in {count(figure.requests, 'request')}, "
            f"against a limit of {shown(goal, limit)}"
        )
        if figure.misses(goal, limit):
            return CheckResult("fail", sentence)
        if figure.high is None:
            needed = math.ceil(figure.burst * requests_needed(goal, figure.runs))
            sentence += f". It takes {needed:,} requests or more"
        if not figure.holds(goal, limit):
            open_questions[goal] = sentence
        said.append(sentence)
    if not open_questions:
        return CheckResult("pass", "; ".join(said))
    is_required = any(map(goals.quantile, open_questions))
    return CheckResult("unchecked", "; ".join(open_questions.values()), required=is_required)


def in_an_audit(limits: dict[Goal, float], audit: Load, reference: Load) -> CheckResult:
    """Fail a mean that misses, or a percentile that clearly does. One run passes no limit."""
    figures = {goal: audit.figure(goal, reference) for goal in limits}
    uses = {goal: goals.use(goal, figures[goal], limit) for goal, limit in limits.items()}
    # To get log-probabilities, the audit may have asked for whole replies.
    may_be_its_doing = audit.has_whole_replies and reference.has_whole_replies
    for goal, use in uses.items():
        most = _CLEAR_MISS if goals.quantile(goal) else 1.0
        if use > most and (goal == "throughput" or not may_be_its_doing):
            return CheckResult("fail", goals.against(goal, figures[goal], limits[goal]))
    worst = max(uses, key=uses.__getitem__)
    sentence = goals.against(worst, figures[worst], limits[worst])
    return CheckResult(
        "unchecked", f"{sentence}, in one run, which gives no interval", required=uses[worst] > 1
    )
