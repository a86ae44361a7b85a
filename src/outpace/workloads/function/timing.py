"""Times two functions in turns, each in a fresh process, and every call on fresh inputs."""

import time

import numpy as np

from outpace.run.launch import Launch
from outpace.verify.evidence import Pair, Timed, Turn
from outpace.verify.functions import error_of
from outpace.workloads import helpers
from outpace.workloads.function.reference import fresh_seeds

_TURN_SECONDS = 0.05
_STOCKING_SECONDS = 0.1
_WINDOW_SECONDS = 1.0
_MOST_CALLS = 1000
_MOST_BYTES = 1 << 28
_FEWEST_TURNS = 4
_MOST_TURNS = 12
_WARM_CALLS = 2


class TimedPair(Pair):
    sample_error: float


def timed_pair(
    in_order: list[Launch], size: int, gradients: bool, candidate_first: bool, startup: float
) -> TimedPair:
    for _ in range(2):  # the first may compile
        stock = {}
        seconds = []
        for launch in in_order:
            stock = helpers.ask(launch, "stock", size=size, seeds=fresh_seeds(_WARM_CALLS))
            seconds.append(helpers.ask(launch, "run", gradients=gradients)["seconds"] / _WARM_CALLS)
    most = min(
        _MOST_CALLS, _MOST_BYTES / max(stock["bytes"], 1), _STOCKING_SECONDS / stock["seconds"]
    )
    calls = max(1, int(min(most, _TURN_SECONDS / min(seconds), 10 * _TURN_SECONDS / max(seconds))))
    turns: list[list[Turn]] = [[], []]
    values: list[list[float]] = [[], []]
    for launch in in_order:
        launch.freeze()
    turn_count = int(np.clip(_WINDOW_SECONDS / (calls * max(seconds)), _FEWEST_TURNS, _MOST_TURNS))
    for _ in range(turn_count):
        seeds = fresh_seeds(calls)
        for side, launch in enumerate(in_order):
            launch.thaw()
            helpers.ask(launch, "stock", size=size, seeds=seeds)
            started = time.perf_counter()
            inside = helpers.ask(launch, "run", gradients=gradients)["seconds"]
            turns[side].append(
                Turn(
                    updates=calls,
                    seconds=time.perf_counter() - started,
                    inside_seconds=inside,
                    compiled=False,
                )
            )
            values[side] += helpers.ask(launch, "sampled")["values"]
            launch.freeze()
    sides = []
    for launch, taken in zip(in_order, turns, strict=True):
        launch.thaw()
        peak = helpers.ask(launch, "describe")["peak_bytes"]
        sides.append(Timed(startup_seconds=startup, turns=taken, peak_bytes=peak, samples=[]))
    step = -1 if candidate_first else 1
    ours, theirs = sides[::step]
    expected, found = values[::step]
    alike = len(expected) == len(found)
    error = (
        error_of(np.array(found, dtype=float), np.array(expected, dtype=float)).overall
        if alike
        else np.inf
    )
    return TimedPair(
        baseline=ours,
        candidate=theirs,
        candidate_first=candidate_first,
        interleaved=True,
        sample_error=error,
    )
