"""Runs trials side by side, one at each place that is ready. One place needs no threads."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from outpace import clock
from outpace.engine.engine import Engine
from outpace.errors import OutpaceError
from outpace.journal.records import Trial
from outpace.run.places.place import Place
from outpace.search.space import Point
from outpace.workloads.context import Context


class TrialPool:
    def __init__(
        self, context: Context, places: list[Place], threads: ThreadPoolExecutor | None
    ) -> None:
        self._context = context
        self._places = places
        self._threads = threads
        self._running: dict[Future[Trial | None], tuple[Place, Point]] = {}

    @property
    def works_side_by_side(self) -> bool:
        return self._threads is not None

    @property
    def pending(self) -> list[Point]:
        return [point for _, point in self._running.values()]

    @property
    def free_place(self) -> Place | None:
        """A free place that is ready or, if nothing is running, the first. Otherwise None."""
        busy = [place for place, _ in self._running.values()]
        free = [place for place in self._places if not any(place is other for other in busy)]
        return next((place for place in free if place.is_ready), None if busy else free[0])

    def start(self, place: Place, point: Point, run: Callable[[], Trial | None]) -> None:
        def run_there() -> Trial | None:
            self._context.places.bind(place)
            return run()

        future: Future[Trial | None]
        if self._threads:
            future = self._threads.submit(run_there)
        else:
            future = Future()
            future.set_result(run())
        self._running[future] = place, point

    def finished(self) -> Iterator[Trial | None]:
        """Yield the trials that end within a second, and None for one that ran out of time.

        If a place other than the first fails, it is released and its trial is dropped.
        """
        started = clock.now()
        done, _ = wait(self._running, 1.0, FIRST_COMPLETED)
        waited = clock.now() - started
        self._context.charge(waited * sum(place.is_ready for place in self._places[1:]))
        for future in done:
            place = self._running.pop(future)[0]
            if place is not self._places[0] and _failed_there(future):
                self._places = [other for other in self._places if other is not place]
                place.release()
            else:
                yield future.result()


def _failed_there(future: Future[Trial | None]) -> bool:
    if future.exception():
        return isinstance(future.exception(), OutpaceError)
    trial = future.result()
    return trial is not None and trial.fate == "machine_fault"


@contextlib.contextmanager
def pool_for(engine: Engine) -> Iterator[TrialPool]:
    context = engine.context
    command = engine.tunables.job.launch
    ranks = engine.diagnosis.machine.ranks
    with context.places.for_trials(command, ranks, context.parallel) as places:
        if len(places) == 1:
            yield TrialPool(context, places, None)
            return
        context.progress.done(f"up to {len(places)} trials run side by side")
        with ThreadPoolExecutor(len(places)) as threads:
            try:
                yield TrialPool(context, places, threads)
            except BaseException:
                context.workspace.closing.set()
                raise
