"""Finds the Python loops that operators run in, and how often each repeats one operator."""

from __future__ import annotations

import ast
import functools
import linecache
from collections import Counter, defaultdict
from types import FrameType
from typing import Any, NamedTuple

from .. import locations

_COMPREHENSIONS = (ast.ListComp, ast.GeneratorExp, ast.DictComp)


class _Loop(NamedTuple):
    path: str
    first: int
    last: int
    over: str
    is_recurrent: bool
    """Whether an iteration reads what the one before it assigned."""
    calls_its_items: bool


class Loops:
    def __init__(self, where: locations.Locations) -> None:
        self._where = where
        self._calls: Counter[tuple[Any, ...]] = Counter()
        self._training: set[_Loop] = set()

    def see_operator(self, name: str, frame: FrameType | None) -> None:
        self._calls[(name, *self._stack(frame))] += 1

    def see_backward(self, frame: FrameType) -> None:
        """Note the loops around a backward pass, which are the training's own."""
        for code, line, _ in self._stack(frame):
            self._training.update(_loops_at(code.co_filename, line))

    def _stack(self, frame: FrameType | None) -> list[tuple[Any, int, int]]:
        own = (outer for outer in locations.frames(frame) if self._where.at(outer))
        return [(outer.f_code, outer.f_lineno, outer.f_lasti) for outer in own]

    def report(self) -> list[dict[str, Any]]:
        """Return each function's outermost loops, with the operators that ran in them, by line."""
        found: dict[_Loop, dict[str, Any]] = {}
        for (_, *stack), count in self._calls.items():
            innermost = self._where.written(
                stack[0][0].co_filename, stack[0][1], stack[0][0].co_name
            )
            around = {}
            for code, line, _ in stack:  # a comprehension has a frame inside its function's
                loops = [
                    one for one in _loops_at(code.co_filename, line) if one not in self._training
                ]
                around.update(dict.fromkeys(loops[:1], code.co_name))
            for depth, (loop, function) in enumerate(around.items()):
                entry = found.setdefault(loop, self._entry(loop, function))
                entry["calls"][innermost] += count
                if depth == 0:
                    entry["times"] = max(entry["times"], count)
        return list(found.values())

    def _entry(self, loop: _Loop, function: str) -> dict[str, Any]:
        return {
            "location": self._where.written(loop.path, loop.first, function),
            "over": loop.over,
            "is_recurrent": loop.is_recurrent,
            "calls_its_items": loop.calls_its_items,
            "times": 0,
            "calls": defaultdict(int),
        }


@functools.cache
def _loops_at(path: str, line: int) -> list[_Loop]:
    """Return the loops around a line, the outermost first."""
    return [loop for loop in _loops_in(path) if loop.first <= line <= loop.last]


@functools.cache
def _loops_in(path: str) -> list[_Loop]:
    try:
        module = ast.parse("".join(linecache.getlines(path)))
    except (SyntaxError, ValueError):
        return []
    found = []
    for node in ast.walk(module):  # which gives outer nodes first
        if isinstance(node, (ast.For, *_COMPREHENSIONS)):
            header = node if isinstance(node, ast.For) else node.generators[0]
            items = {name.id for name in ast.walk(header.target) if isinstance(name, ast.Name)}
            lines = node.lineno, node.end_lineno or node.lineno
            over = ast.unparse(header.iter)[:60]
            found.append(_Loop(path, *lines, over, _is_recurrent(node), _calls(node, items)))
    return found


def _calls(loop: ast.AST, items: set[str]) -> bool:
    """Return whether the loop calls its items, as in `layer(x)` or `self.layers[i](x)`."""
    called = (node.func for node in ast.walk(loop) if isinstance(node, ast.Call))
    names = (func.slice if isinstance(func, ast.Subscript) else func for func in called)
    return any(isinstance(name, ast.Name) and name.id in items for name in names)


def _is_recurrent(loop: ast.AST) -> bool:
    if not isinstance(loop, ast.For):
        return False
    names = [n for statement in loop.body for n in ast.walk(statement) if isinstance(n, ast.Name)]
    sums = {
        id(node.value.left)
        for node in ast.walk(loop)
        if isinstance(node, ast.Assign)
        and isinstance(node.value, ast.BinOp)
        and isinstance(node.value.op, (ast.Add, ast.Sub))
        and ast.unparse(node.value.left) == ast.unparse(node.targets[0])
    }
    bound = {name.id for name in ast.walk(loop.target) if isinstance(name, ast.Name)}
    assigned = {name.id for name in names if isinstance(name.ctx, ast.Store)}
    # An assignment takes effect after the last line of its value.
    ends = {
        id(name): (node.end_lineno or 0) + 0.5
        for node in ast.walk(loop)
        if isinstance(node, ast.Assign)
        for target in node.targets
        for name in ast.walk(target)
    }
    for name in sorted(names, key=lambda name: ends.get(id(name), name.lineno)):
        if isinstance(name.ctx, ast.Store):
            bound.add(name.id)
        elif name.id in assigned - bound and id(name) not in sums:
            return True
    return False
