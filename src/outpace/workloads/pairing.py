"""Adds fresh pairs until the answer is clear or the time is spent."""

import contextlib
import random
from collections.abc import Callable, Iterator

from outpace import clock
from outpace.run.failure import LaunchFailed
from outpace.verify import timing
from outpace.workloads.context import Context


@contextlib.contextmanager
def unless_out_of_time() -> Iterator[None]:
    try:
        yield
    except LaunchFailed as failure:
        if failure.cause != "out_of_time":
            raise


def until_settled(
    context: Context,
    next_pair: Callable[[], float],
    is_settled: Callable[[list[float]], bool] = timing.is_settled,
    shown: str = "{:.3f}x",
) -> list[float]:
    found: list[float] = []
    pair_seconds = 0.0
    with unless_out_of_time():
        while not is_settled(found):
            needed = min((look for look in timing.LOOKS if look > len(found)), default=len(found) + 1) - len(found)
            if len(found) in timing.LOOKS and needed * pair_seconds > context.seconds_left:
                break
            started = clock.now()
            found.append(next_pair())
            pair_seconds = clock.now() - started
            context.progress.done(f"pair {len(found)}: {shown.format(found[-1])}")
    return found


def candidate_goes_first(earlier: list[bool]) -> bool:
    """Random blocks of AB BA: launch order has an effect of its own, and drift cancels within a block."""
    return not earlier[-1] if len(earlier) % 2 else random.random() < 0.5
