"""Rewrites a loop over items so that its model calls run in batches.

The loop's body stays. A new function repeats just the statements that lead to each model call, and
the helper `batch_ahead` uses it to learn the coming calls' arguments.
"""

import ast
import copy

import libcst as cst

from outpace.diagnose.recording import split
from outpace.job.patch import Edit
from outpace.patches import syntax
from outpace.patches.inference import inserting
from outpace.patches.source import Source
from outpace.verify.inference.evidence import Caller

_COMPREHENSIONS = (cst.ListComp, cst.SetComp, cst.DictComp, cst.GeneratorExp)
_STORING = ("append", "extend", "add", "write", "writerow", "update")
_BLOCKS = (ast.If, ast.For, ast.While, ast.With)


class _Unsuitable(Exception):
    """A call depends on an earlier call's result, or on an earlier iteration."""


class _Slicer:
    """Keeps the statements that the model calls' arguments depend on, going backwards."""

    def __init__(self, lines: set[int]) -> None:
        self._lines = lines
        self.needed: set[str] = set()
        self.calls = 0

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        kept: list[ast.stmt] = []
        for statement in reversed(body):
            kept[:0] = self._statement(statement)
        return kept

    def _calls_the_model(self, node: ast.stmt) -> bool:
        return not self._lines.isdisjoint(range(node.lineno, (node.end_lineno or 0) + 1))

    def _statement(self, statement: ast.stmt) -> list[ast.stmt]:
        if isinstance(statement, ast.Try):
            return self.block(statement.body)
        if isinstance(statement, _BLOCKS):
            return self._compound(statement)
        if self._calls_the_model(statement):
            value = getattr(statement, "value", None)
            if value is None or _changes(statement) & self.needed:
                raise _Unsuitable
            if (call := syntax.method(value)) and call[1] in _STORING and call[2]:
                value = call[2][-1]
            self.calls += 1
            self.needed |= syntax.read_first([value])
            return syntax.statements(f"yield lambda: ({syntax.code(value)})")
        if isinstance(statement, ast.Continue | ast.Break):
            return [statement] if self.calls else []
        if _changes(statement) & self.needed:
            self.needed |= syntax.read_first([statement])
            return [statement]
        return []

    def _compound(self, statement: ast.If | ast.For | ast.While | ast.With) -> list[ast.stmt]:
        kept = copy.copy(statement)
        calls = self.calls
        # A loop's later statements feed its earlier ones, so slice it twice.
        for _ in range(2 if isinstance(statement, ast.For | ast.While) else 1):
            self.calls = calls
            if isinstance(statement, ast.While) and _changes(statement) & self.needed:
                self.needed |= syntax.names(statement.test)
            kept.body = self.block(statement.body)
        other = [] if isinstance(statement, ast.With) else self.block(statement.orelse)
        if not (kept.body or other):
            return []
        if isinstance(statement, ast.While) and self._calls_the_model(statement):
            raise _Unsuitable
        kept.body = kept.body or [ast.Pass()]
        if isinstance(kept, ast.With):
            if self._calls_the_model(statement):
                return kept.body  # such as `no_grad`, which does not change the arguments
            header: list[ast.AST] = list(kept.items)
        else:
            kept.orelse = other
            header = [kept.iter if isinstance(kept, ast.For) else kept.test]
        self.needed |= syntax.read_first(header)
        return [kept]


def _changes(statement: ast.stmt) -> set[str]:
    """Return the names that a statement assigns, or may change by a method or an attribute."""
    found = syntax.written([statement])
    for node in ast.walk(statement):
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
            found.add(syntax.code(node))
        elif isinstance(node, ast.Expr) and (call := syntax.method(node.value)):
            found |= (
                {syntax.root(call[0])} if call[1] in ("insert", "pop", "update", "to") else set()
            )
    return found


def _leading_to_the_calls(loop: ast.For, lines: set[int]) -> list[ast.stmt]:
    slicer = _Slicer(lines)
    kept = slicer.block(loop.body)
    own = syntax.names(loop.target)
    lambdas = [n.body for s in kept for n in ast.walk(s) if isinstance(n, ast.Lambda)]
    from_outside = (syntax.read_first([*kept, *lambdas]) | syntax.changed(kept)) - own
    from_outside -= syntax.assigned(kept) - syntax.read_first(kept)
    if not slicer.calls or from_outside & (syntax.assigned(loop.body) | syntax.changed(kept)):
        raise _Unsuitable
    if any(isinstance(node, ast.Break | ast.Continue) for s in kept for node in ast.walk(s)):
        once = ast.For(ast.Name("_", ast.Store()), syntax.expression("range(1)"), kept, [])
        return [once]
    return kept


def _as_a_loop(source: Source, node: cst.CSTNode) -> tuple[ast.For, int, cst.CSTNode] | None:
    """Return a loop or a comprehension as a `for`, its lines' offset, and what it iterates."""
    if isinstance(node, cst.For):
        loop = inserting.parsed(source, node)
        if isinstance(loop, ast.For):
            return loop, source.lines(node).start - loop.lineno, node.iter
    elif isinstance(node, _COMPREHENSIONS) and not (node.for_in.inner_for_in or node.for_in.ifs):
        value = source.code(node.value if isinstance(node, cst.DictComp) else node.elt)
        text = f"for ({source.code(node.for_in.target)}) in _: ({value})"
        (loop,) = syntax.statements(text)
        assert isinstance(loop, ast.For)
        return loop, source.lines(node).start - 1, node.for_in.iter
    return None


def edits(
    source: Source, caller: Caller, lines: set[int], method: str, run_together: str
) -> list[Edit] | None:
    """Return the edits that batch the outermost suitable loop around the caller, or None.

    `lines` are all those of the file that lead to calls of this model.
    """
    statement = inserting.statement_at(source, caller)
    if statement is None or not caller.model:
        return None
    line = split(caller.location)[1]
    inner = [
        node
        for node in source.nodes
        if isinstance(node, _COMPREHENSIONS) and line in source.lines(node)
    ]
    for node in [*inserting.loops_around(source, statement, caller.model)[::-1], *inner[:1]]:
        if (found := _as_a_loop(source, node)) is None:
            continue
        loop, offset, items = found
        own_lines = {number - offset for number in lines} if isinstance(node, cst.For) else {1}
        try:
            body = _leading_to_the_calls(loop, own_lines)
        except _Unsuitable:
            continue
        names = syntax.Names(name.value for name in source.all(cst.Name))
        name = names.new("model_calls")
        item = loop.target.id if isinstance(loop.target, ast.Name) else names.new("item")
        if not isinstance(loop.target, ast.Name):
            body = [*syntax.statements(f"{syntax.code(loop.target)} = {item}"), *body]
        helpers = [inserting.definitions(source, node, h) for h in (run_together, "batch_ahead")]
        if helpers[0] is None or helpers[1] is None:
            return None
        iterated = f"({source.code(items)})" if isinstance(items, cst.Tuple) else source.code(items)
        arguments = f'{name}, {caller.model}, "{method}", {run_together}'
        first = node if isinstance(node, cst.For) else statement
        return [
            *helpers[0],
            *helpers[1],
            source.before(first, syntax.code(syntax.function(name, [item], body)) + "\n"),
            source.replace(items, f"batch_ahead({iterated}, {arguments})"),
        ]
    return None
