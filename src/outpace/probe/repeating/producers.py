"""Makes the processes that fill one `multiprocessing.Queue` take turns, so that runs repeat.

A hand-written sampler often starts several seeded processes on one queue. They race, so two runs
get different batches. Taking turns is one of the orders that the race can give, and the one that a
DataLoader uses. A `put` is only ever delayed. Processes that cannot keep that order race again.
"""

from __future__ import annotations

import mmap
import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.queues import Queue, SimpleQueue
from typing import Any

from .. import patching

_POLL_SECONDS = 0.05
"""The length of a poll. Waits count polls, not time, since the harness can freeze a job."""
_POLLS_FOR_MORE_PRODUCERS = 20
_POLLS_FOR_A_TURN = 100
_PRODUCERS, _ALL_STARTED, _RACING = range(3)


def install() -> None:

    @patching.wrap(BaseProcess, "start")
    def start_in_order(start: patching.Original, /, process: Any) -> None:
        queue = _only_queue(process)
        if queue is not None:
            if not hasattr(queue, "outpace_order"):
                queue.outpace_order = _Order(queue)
            process._target = queue.outpace_order.add(process._target)
        start(process)


def _only_queue(process: Any) -> Any:
    """Return the queue of a forked daemon process that is given no other queue or pipe."""
    if not process.daemon or getattr(process, "_target", None) is None:
        return None
    arguments = [*process._args, *process._kwargs.values()]
    channels = [
        argument for argument in arguments if isinstance(argument, (Queue, SimpleQueue, Connection))
    ]
    if len(channels) != 1 or not isinstance(channels[0], Queue):
        return None
    method = getattr(process, "_start_method", None) or multiprocessing.get_start_method()
    return channels[0] if method == "fork" else None


class _Order:
    """The turns of one queue's producers.

    A producer takes one turn to put an item in the queue, and another to write it to the pipe.
    """

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._shared: Any = memoryview(mmap.mmap(-1, 24)).cast("q")
        self._context = multiprocessing.get_context("fork")
        self._to_put = [self._context.Semaphore(1)]
        self._to_send = [self._context.Semaphore(1)]
        self._in_a_producer = False
        get = queue.get

        def noted_get(*args: Any, **kwargs: Any) -> Any:
            self._shared[_RACING if self._in_a_producer else _ALL_STARTED] = 1
            return get(*args, **kwargs)

        queue.get = noted_get

    def add(self, target: Callable[..., Any]) -> Callable[..., Any]:
        """Return the function that the next producer runs in place of `target`."""
        number = self._shared[_PRODUCERS]
        self._shared[_PRODUCERS] += 1
        if self._shared[_ALL_STARTED]:
            self._shared[_RACING] = 1
        # Create the next producer's semaphores now, since this one must inherit them.
        for semaphores in (self._to_put, self._to_send):
            semaphores.append(self._context.Semaphore(0))

        def produce(*args: Any, **kwargs: Any) -> None:
            self._enter_producer(number)
            try:
                target(*args, **kwargs)
                self._queue.close()
                self._queue.join_thread()
            finally:
                self._shared[_RACING] = 1

        return produce

    def _enter_producer(self, number: int) -> None:
        self._in_a_producer = True
        queue = self._queue
        put = queue.put
        putting = _Turn(self._shared, self._to_put, number, held_up=queue.full)
        sending = _Turn(self._shared, self._to_send, number, held_up=lambda: not queue.empty())
        queue._wlock = _LockInTurn(queue._wlock, sending)

        def put_in_turn(obj: Any, block: bool = True, timeout: float | None = None) -> None:
            if not block or timeout is not None:  # the caller does not allow a long wait
                self._shared[_RACING] = 1
            putting.take()
            put(obj, block, timeout)
            putting.pass_on()

        queue.put = put_in_turn


class _Turn:
    def __init__(
        self, shared: Any, semaphores: list[Any], number: int, held_up: Callable[[], bool]
    ) -> None:
        """Set up the turn of producer `number`.

        `held_up` returns whether the producers are waiting because of the consumer.
        """
        self._shared = shared
        self._semaphores = semaphores
        self._number = number
        self._held_up = held_up

    def take(self) -> None:
        polls = 0
        semaphore = self._semaphores[self._number]
        while not self._shared[_RACING] and not semaphore.acquire(timeout=_POLL_SECONDS):
            polls = 0 if self._held_up() else polls + 1
            if polls == _POLLS_FOR_A_TURN:
                self._shared[_RACING] = 1

    def pass_on(self) -> None:
        for _ in range(_POLLS_FOR_MORE_PRODUCERS):
            if self._shared[_ALL_STARTED] or not self._is_last():
                break
            time.sleep(_POLL_SECONDS)
        if self._is_last():
            self._shared[_ALL_STARTED] = 1
        if not self._shared[_RACING]:
            self._semaphores[0 if self._is_last() else self._number + 1].release()

    def _is_last(self) -> bool:
        return bool(self._number + 1 == self._shared[_PRODUCERS])


class _LockInTurn:
    """Stands in for the lock under which a queue's thread writes to the pipe."""

    def __init__(self, lock: Any, turn: _Turn) -> None:
        self._lock = lock
        self._turn = turn

    def acquire(self) -> None:
        self._turn.take()
        self._lock.acquire()

    def release(self) -> None:
        self._lock.release()
        self._turn.pass_on()
