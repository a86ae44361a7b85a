"""Wraps the loops around a job's optimizer step, so that a rehearsal can shorten them.

Every line keeps its number. `probe/rehearsing/loops.py` has the functions that are called.
"""

import ast
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from outpace.job.variant import Variant, content_of
from outpace.probe.rehearsing.loops import NAME

_Loop = ast.For | ast.While
_Wrapping = tuple[ast.expr, str, str]
"""An expression, and the texts that go before and after it."""


@dataclass(frozen=True)
class Wrapped:
    variant: Variant
    depth: int
    """How many loops are around the step."""


def wrapped(project: Path, variant: Variant, stack: list[tuple[str, int]]) -> Wrapped:
    """Return the variant with its training loops wrapped.

    `stack` has the job's own files and lines at the step, outermost first.
    """
    sources = {name: variant.files.get(name) or content_of(project / name) for name, _ in stack}
    trees = {name: _parsed(source) for name, source in sources.items()}
    loops = [(name, loop) for name, line in stack for loop in _loops_around(trees[name], line)]
    loops = list(dict.fromkeys(loops))
    wrappings: dict[str, dict[ast.expr, _Wrapping]] = {}
    for number, (name, loop) in enumerate(loops):
        found = [_header(loop, number == 0, number == len(loops) - 1), *_conditions(loop)]
        wrappings.setdefault(name, {}).update({each[0]: each for each in found})
    files = {
        name: _applied(sources[name] or b"", list(found.values()))
        for name, found in wrappings.items()
    }
    # Columns count UTF-8, so a line in another encoding may have been cut in the wrong place.
    if not all(_parsed(source).body for source in files.values()):
        return Wrapped(variant, 0)
    return Wrapped(replace(variant, files={**variant.files, **files}), len(loops))


def _parsed(source: bytes | None) -> ast.Module:
    try:
        return ast.parse(source or b"")
    except (SyntaxError, ValueError):  # the job's Python may be newer than ours
        return ast.Module([], [])


def _loops_around(node: ast.AST, line: int) -> list[_Loop]:
    """Return the loops of one function whose bodies hold the line, outermost first."""
    found: list[_Loop] = []
    for inner in ast.walk(node):
        if not isinstance(inner, _Loop | ast.FunctionDef):
            continue
        if inner.body[0].lineno <= line <= (inner.body[-1].end_lineno or 0):
            found = [] if isinstance(inner, ast.FunctionDef) else [*found, inner]
    return found


def _header(loop: _Loop, outermost: bool, innermost: bool) -> _Wrapping:
    if isinstance(loop, ast.While):
        return loop.test, f"({NAME}.goes_on() and (", "))"
    return loop.iter, f"({NAME}.items((", f"), {outermost}, {innermost}))"


def _conditions(loop: _Loop) -> Iterator[_Wrapping]:
    """Yield a wrapping for each test in the loop that has the form `step % interval == 0`."""
    for statement in ast.walk(loop):
        if not isinstance(statement, ast.If):
            continue
        for test in _parts(statement.test):
            match test:
                case ast.Compare(left=ast.BinOp(op=ast.Mod()) as remainder, ops=[ast.Eq()]):
                    pass
                case ast.UnaryOp(op=ast.Not(), operand=ast.BinOp(op=ast.Mod()) as remainder):
                    pass
                case _:
                    continue
            if _can_be_repeated(remainder):
                where = (test.col_offset, statement.lineno, statement.body[-1].end_lineno)
                operands = f"{ast.unparse(remainder.left)}, {ast.unparse(remainder.right)}"
                yield test, f"({NAME}.due((", f"), {operands}, {where}))"


def _parts(test: ast.expr) -> list[ast.expr]:
    """Return the operands of a test's `and` and `or`."""
    if isinstance(test, ast.BoolOp):
        return [part for value in test.values for part in _parts(value)]
    return [test]


def _can_be_repeated(expression: ast.expr) -> bool:
    """Return whether evaluating the expression a second time changes nothing."""
    return not any(
        isinstance(node, ast.NamedExpr)
        or (isinstance(node, ast.Call) and ast.unparse(node.func) not in ("len", "int", "max"))
        for node in ast.walk(expression)
    )


def _applied(source: bytes, wrappings: list[_Wrapping]) -> bytes:
    bom = b"\xef\xbb\xbf" if source.startswith(b"\xef\xbb\xbf") else b""
    lines = source.removeprefix(bom).splitlines(keepends=True)
    insertions = []
    for node, before, after in wrappings:
        insertions.append((node.lineno, node.col_offset, before))
        insertions.append((node.end_lineno or 0, node.end_col_offset or 0, after))
    for line, column, text in sorted(insertions, reverse=True):
        lines[line - 1] = lines[line - 1][:column] + text.encode() + lines[line - 1][column:]
    return bom + b"".join(lines)
