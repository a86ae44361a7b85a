"""For the benchmarks that call Outpace's stages themselves."""

import contextlib

from outpace.report.progress import Display
from outpace.workloads.session import Budget, open_session


@contextlib.contextmanager
def session_in(folder, seconds=7200):
    with (
        Display(seconds).shown() as display,
        open_session(
            folder.resolve(), display, Budget(seconds), "auto", lambda _: False
        ) as session,
    ):
        yield session
