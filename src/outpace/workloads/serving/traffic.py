"""Sends a list of requests, a fixed number at once or each at its own time."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

Fields = dict[str, Any]

MOST_AT_ONCE = 4096
_TICK_SECONDS = 1.0
_LEAST_SHARE_SENT = 0.25


class Allowance(NamedTuple):
    """How many requests may be slower than a limit, before their percentile must miss it."""

    quantity: str
    seconds: float
    requests: int

    def is_exceeded_by(self, answer: Fields) -> bool:
        if self.quantity == "ttft":
            return bool(answer["first_seconds"] > self.seconds)
        further = answer["token_count"] - 1
        return bool(
            further > 0 and answer["seconds"] - answer["first_seconds"] > self.seconds * further
        )


class RequestFailed(Exception):
    def __init__(self, index: int, error: Exception) -> None:
        super().__init__(str(error))
        self.index = index


def send(
    complete: Callable[[int, float], Fields],
    number: int,
    concurrency: int,
    offsets: list[float] | None = None,
    allowances: Sequence[Allowance] = (),
    progressed: Callable[[], None] = lambda: None,
) -> dict[int, Fields]:
    """Send the requests, and return the answers by index.

    `complete` sends the request of an index, and counts its latency from the given reading of
    `perf_counter`. With `offsets` that is when the request was due, so a late start counts too,
    and no request waits for an earlier one's answer.

    Once an allowance is used up and a quarter of the requests have been sent, no more are sent.
    """
    too_slow: list[Allowance] = []
    has_missed = threading.Event()
    has_failed = threading.Event()

    def is_wanted(index: int) -> bool:
        is_enough = has_missed.is_set() and index >= _LEAST_SHARE_SENT * number
        return not (is_enough or has_failed.is_set())

    def answer(index: int, due: float | None) -> Fields | None:
        if not is_wanted(index):
            return None
        try:
            found = complete(index, time.perf_counter() if due is None else due)
        except Exception as error:
            has_failed.set()
            raise RequestFailed(index, error) from error
        too_slow.extend([each for each in allowances if each.is_exceeded_by(found)])
        if any(seen > each.requests for each, seen in Counter(too_slow[:]).items()):
            has_missed.set()
        return found

    started = time.perf_counter()
    futures: list[Future[Fields | None]] = []
    threads = ThreadPoolExecutor(MOST_AT_ONCE if offsets else concurrency)
    try:
        for index in range(number):
            due = started + offsets[index] if offsets else None
            while due and is_wanted(index) and (wait := due - time.perf_counter()) > 0:
                time.sleep(min(wait, _TICK_SECONDS))
                progressed()
            futures.append(threads.submit(answer, index, due))
        answers = {}
        for index, future in enumerate(futures):
            if found := future.result():
                answers[index] = found
                progressed()
        return answers
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
