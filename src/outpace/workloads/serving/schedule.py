"""Which requests a launch sends, and when: as answers come back, at a rate, or as recorded."""

import itertools
import math
import random
from pathlib import Path

from outpace.errors import OutpaceError
from outpace.job.kinds import Serving
from outpace.units import duration
from outpace.verify import goals
from outpace.workloads.serving import requests
from outpace.workloads.serving.traffic import Allowance


class Schedule:
    def __init__(self, project: Path, wanted: Serving) -> None:
        self._wanted = wanted
        path = project / wanted.requests
        self.bodies, self._times = (
            requests.read_trace(path) if wanted.timestamps else (requests.read(path), [])
        )
        self.every = list(range(len(self.bodies)))
        self.held_back = requests.held_back(len(self.bodies))
        self.searched = sorted({*self.every} - {*self.held_back})

    def offsets(self, numbers: list[int], seed: int = 0) -> list[float] | None:
        """Return when each of these requests is due, in seconds. None if they wait their turn.

        A request of a trace keeps its gap to the one before it there, so leaving some out does not
        lower the rate. Other arrivals are Poisson. Both are scaled to have exactly any given rate.
        """
        rate = self._wanted.rate
        if self._times:
            gaps = [self._times[number] - self._times[number - 1] for number in numbers[1:]]
        elif rate:
            generator = random.Random(seed)
            gaps = [generator.expovariate(rate) for _ in numbers[1:]]
        else:
            return None
        scale = len(gaps) / rate / sum(gaps) if rate and any(gaps) else 1.0
        return [scale * offset for offset in itertools.accumulate(gaps, initial=0.0)]

    def allowances(self, number: int) -> list[Allowance]:
        """Return how many of so many requests may exceed each limit on a percentile."""
        return [
            Allowance(goals.quantity(goal), limit, number - math.floor(share * number))
            for goal, limit in self._wanted.limits.items()
            if (share := goals.quantile(goal))
        ]

    @property
    def _seconds(self) -> float:
        return (self.offsets(self.every) or [0.0])[-1]

    def require_time(self, seconds_left: float) -> None:
        """Raise if the arrivals of one launch would outlast the time left."""
        if self._seconds <= max(seconds_left, 0):
            return
        step = "Give fewer requests, a higher `--rate` or more `--time`."
        if self._times and not self._wanted.rate:
            step += ' If the timestamps are milliseconds, name them "timestamp_ms".'
        raise OutpaceError(
            f"The requests arrive over {duration(self._seconds)}, "
            f"and {duration(max(seconds_left, 0))} is left for all launches.",
            step,
        )

    @property
    def described(self) -> str:
        if not self._wanted.is_scheduled:
            when = f"{self._wanted.concurrency} at once"
        else:
            how = "as recorded" if self._times else "at random"
            when = f"arriving {how} over {duration(self._seconds)}"
        return f"{len(self.every):,}, {when}; {len(self.held_back)} are held back"
