"""Finds out whether the lines that a patch changed are run.

A trace function watches until each patch has run or the harness says stop, which it does before it
times anything. Lines that torch.compile turns into a graph are never run by Python, so its tracer
is watched too.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

from .. import imports

_CALLS_BETWEEN_LOOKS = 200
_STOP = "stop"
MARKS = "outpace-lines"
"""A folder in the job's TMPDIR, with an empty file for each group of lines that has run."""

_watchers: list[_Watcher] = []


def install(config: dict[str, Any]) -> None:
    if config["watched_lines"]:
        _watchers.append(_Watcher(config))


def stop() -> list[int]:
    """Stop watching in every process on this node, and return the patches that may have run.

    Each patch is given by its number.
    """
    return [number for watcher in _watchers for number in watcher.stop()]


class _Watcher:
    """Traces one process, and marks each patch whose lines run.

    The marks are empty files that all processes share, since loader workers run patched lines too.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        self._folder = os.path.join(config["temporary"], MARKS)
        self._count = len(config["watched_lines"])
        self._unseen = set(range(self._count))
        self._calls = 0
        self._by_path: dict[str, dict[int, list[int]]] = {}
        self._by_spelling: dict[str, dict[int, list[int]]] = {}
        for number, files in enumerate(config["watched_lines"]):
            for name, lines in files.items():
                for root in filter(None, (config["project"], config["copy"])):
                    path = os.path.realpath(os.path.join(root, name))
                    patches = self._by_path.setdefault(path, {})
                    for line in lines:
                        patches.setdefault(line, []).append(number)
        with contextlib.suppress(OSError):
            os.makedirs(self._folder, exist_ok=True)
        imports.around("torch", lambda torch: self._paused())
        imports.after("torch._dynamo", self._watch_the_compiler)
        threading.settrace(self._on_call)
        sys.settrace(self._on_call)

    def stop(self) -> list[int]:
        # If a debugger has replaced the trace function, any patch may have run.
        replaced = self._unseen and sys.gettrace() != self._on_call and not self._is_marked(_STOP)
        self._mark(_STOP)
        self._unseen.clear()
        self._leave()
        return [number for number in range(self._count) if replaced or self._is_marked(str(number))]

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Any:
        self._calls += 1
        if self._calls % _CALLS_BETWEEN_LOOKS == 0 and self._is_marked(_STOP):
            self._unseen.clear()
        if not self._unseen:
            return self._leave()
        return self._on_line if self._watched_in(frame.f_code.co_filename) else None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            self._see(frame.f_code.co_filename, frame.f_lineno)
        return self._on_line

    def _watched_in(self, file: str) -> dict[int, list[int]]:
        if file not in self._by_spelling:
            self._by_spelling[file] = self._by_path.get(os.path.realpath(file), {})
        return self._by_spelling[file]

    def _see(self, file: str, line: int) -> None:
        for number in self._unseen.intersection(self._watched_in(file).get(line, ())):
            self._mark(str(number))
            self._unseen.discard(number)

    def _leave(self) -> None:
        threading.settrace(None)
        if sys.gettrace() == self._on_call:
            sys.settrace(None)

    def _mark(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.close(os.open(os.path.join(self._folder, name), os.O_CREAT | os.O_WRONLY))

    def _is_marked(self, name: str) -> bool:
        return os.access(os.path.join(self._folder, name), os.F_OK)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        """Pause tracing, which would slow code that makes millions of calls, none the job's."""
        tracer = sys.gettrace()
        sys.settrace(None)
        try:
            yield
        finally:
            sys.settrace(tracer)

    def _watch_the_compiler(self, dynamo: Any) -> None:
        try:
            translator = dynamo.symbolic_convert.InstructionTranslatorBase
            step = translator.step
            compile_frame = dynamo.convert_frame._compile
            skip_code = dynamo.eval_frame.skip_code
        except AttributeError:
            # This torch has other internals and cannot be watched, so any patch may have run.
            for number in range(self._count):
                self._mark(str(number))
            return

        @functools.wraps(step)
        def watched_step(tracer: Any) -> Any:
            try:
                return step(tracer)
            finally:
                self._see(tracer.f_code.co_filename, tracer.lineno)

        @functools.wraps(compile_frame)
        def compile_untraced(*args: Any, **kwargs: Any) -> Any:
            with self._paused():
                return compile_frame(*args, **kwargs)

        # The trace function is called inside compiled regions too, and must not be compiled.
        for function in (
            self._on_call,
            self._on_line,
            self._watched_in,
            self._see,
            self._leave,
            self._mark,
        ):
            skip_code(function.__code__)
        skip_code(self._is_marked.__code__)
        translator.step = watched_step
        dynamo.convert_frame._compile = compile_untraced
