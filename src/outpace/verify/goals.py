"""The figures of a server that can be an objective or have a limit, and their names."""

import re
from typing import Annotated

from pydantic import AfterValidator

from outpace.units import duration

_PERCENTILE = r"p(?:[1-9]\d?(?:\.\d{0,2}[1-9])?)"
_TITLES = {
    "throughput": "Throughput",
    "ttft": "Time to the first token",
    "tpot": "Time for each token",
}
MEANS = tuple(_TITLES)


def _usual_spelling(name: str) -> str:
    """Return the name with any percentile last, as in `ttft_p99`."""
    words = re.split("[_-]", name.strip().lower().replace("median", "p50"))
    spelt = "_".join(sorted(words, key=lambda word: word not in _TITLES))
    if not re.fullmatch(f"throughput|(ttft|tpot)(_{_PERCENTILE})?", spelt):
        raise ValueError(
            "must name throughput, ttft, tpot, or a percentile such as ttft_p99 or tpot_p50, "
            f"not {name!r}"
        )
    return spelt


Goal = Annotated[str, AfterValidator(_usual_spelling)]
"""`throughput`, or `ttft` or `tpot`: the mean, or with a suffix such as `_p99` that percentile."""


def quantity(goal: Goal) -> str:
    """Return `throughput`, `ttft` or `tpot`."""
    return goal.partition("_")[0]


def quantile(goal: Goal) -> float | None:
    """Return the goal's percentile as a share, or None if the goal is not a percentile."""
    percent = goal.partition("_p")[2]
    return round(float(percent) / 100, 5) if percent else None


def title(goal: Goal) -> str:
    return ", ".join([_TITLES[quantity(goal)], *goal.split("_")[1:]])


def shown(goal: Goal, figure: float) -> str:
    return f"{figure:,.1f} tokens a second" if goal == "throughput" else duration(figure)


def use(goal: Goal, figure: float, limit: float) -> float:
    """Return how much of its limit a figure uses. Above 1 it misses the limit."""
    return limit / figure if goal == "throughput" else figure / limit


def against(goal: Goal, figure: float, limit: float) -> str:
    return f"{goal} is {shown(goal, figure)}, against a limit of {shown(goal, limit)}"
