"""Progress on stderr: a live line with the time left on a terminal, and plain lines elsewhere."""

import contextlib
from collections.abc import Iterator

from rich.live import Live
from rich.text import Text

from outpace import clock
from outpace.debug_log import log
from outpace.report.terminal import console


class Display:
    def __init__(self, budget_seconds: float) -> None:
        self.console = console(stderr=True)
        self._started = clock.now()
        self._deadline = self._started + budget_seconds
        self._activity = "starting"
        # Redrawn once a second only: the harness shares the machine with what it times.
        self._live = Live(
            console=self.console, get_renderable=self._line, refresh_per_second=1, transient=True
        )

    def doing(self, activity: str) -> None:
        log.info(activity)
        self._activity = activity
        if not self.console.is_terminal:
            self.console.print(f"[{self._elapsed()}] {activity} ({self._remaining()})")

    def done(self, line: str) -> None:
        log.info(line)
        self.console.print(f"[{self._elapsed()}] {line}")

    @contextlib.contextmanager
    def shown(self) -> Iterator["Display"]:
        with self._live if self.console.is_terminal else contextlib.nullcontext():
            yield self

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Take the live line away during the block, so that a question can be asked."""
        self._live.stop()
        yield
        self._live.start()

    def _line(self) -> Text:
        return Text.assemble(
            f"[{self._elapsed()}] ", (self._activity, "bold"), (f"  {self._remaining()}", "dim")
        )

    def _elapsed(self) -> str:
        return _shown(clock.now() - self._started)

    def _remaining(self) -> str:
        """Say what is left of the time limit.

        It is no estimate of the end: how long a launch compiles, or how many pairs follow, is not
        known ahead.
        """
        left = self._deadline - clock.now()
        return f"{_shown(left)} of the time limit left" if left > 0 else "past the time limit"


def _shown(seconds: float) -> str:
    minutes, rest = divmod(max(0, round(seconds)), 60)
    return f"{minutes}:{rest:02}"
