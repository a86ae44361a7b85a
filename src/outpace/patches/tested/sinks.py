"""Splits a loop's body into what an iteration computes, and where it puts its results."""

import ast
import re
from dataclasses import dataclass, replace

from outpace.patches import syntax
from outpace.patches.syntax import code, expression

_SIGNS = {ast.Add: "+", ast.Sub: "-"}
_MAY_NOT_BE_FINITE = re.compile(r"/|\*\*|log|sqrt|pow|div|exp|norm|mean")
_LEAVING = (ast.Break, ast.Continue, ast.Return, ast.Yield)


@dataclass(frozen=True)
class Sink:
    """A statement that appends, stores or adds up one of an iteration's values."""

    kind: str
    """`append`, `extend`, `=`, `+` or `-`."""
    target: ast.expr
    value: ast.expr
    is_in_place: bool = False


def split(
    body: list[ast.stmt], variables: set[str], batched: set[str]
) -> tuple[list[ast.stmt], list[Sink]] | None:
    """Return the statements and the sinks, or None if an iteration depends on another."""
    body = _without_branches(body, batched, set(variables))
    local = syntax.assigned(body) - syntax.read_first(body) | variables
    kept: list[ast.stmt] = []
    found: list[Sink] = []
    for number, statement in enumerate(body):
        sink = _sink(statement)
        if sink is None or syntax.root(sink.target) in local:
            kept.append(statement)
        elif syntax.names(sink.value) & syntax.assigned(body[number + 1 :]):
            return None
        else:
            found.append(sink)
    everything = [*kept, *(sink.value for sink in found)]
    carried = syntax.read_first(everything) & (syntax.assigned(body) - variables)
    outside = {code(_whole(sink.target)) for sink in found}
    is_read = any(
        code(n) in outside
        for part in everything
        for n in ast.walk(part)
        if isinstance(n, ast.Name | ast.Attribute)
    )
    escapes = any(
        isinstance(node, _LEAVING)
        for statement in kept
        if not isinstance(statement, ast.FunctionDef)
        for node in ast.walk(statement)
    )
    is_unsafe = carried or is_read or escapes or syntax.changed(kept) - local - {"torch"}
    appended = [code(sink.target) for sink in found if sink.kind in ("append", "extend")]
    return None if is_unsafe or not found or len(set(appended)) < len(appended) else (kept, found)


def _whole(target: ast.expr) -> ast.expr:
    return merged(target)[0] if isinstance(target, ast.Subscript) else target


def _sink(statement: ast.stmt) -> Sink | None:
    call = syntax.method(statement.value) if isinstance(statement, ast.Expr) else None
    if call and call[1] in ("append", "extend") and len(call[2]) == 1:
        return Sink(call[1], call[0], call[2][0])
    if isinstance(statement, ast.AugAssign) and type(statement.op) in _SIGNS:
        if isinstance(statement.value, ast.List) and len(statement.value.elts) == 1:
            return Sink("append", statement.target, statement.value.elts[0])
        return Sink(_SIGNS[type(statement.op)], statement.target, statement.value, True)
    if not (isinstance(statement, ast.Assign) and len(statement.targets) == 1):
        return None
    target = statement.targets[0]
    value = statement.value
    is_a_sum = isinstance(value, ast.BinOp) and type(value.op) in _SIGNS
    if isinstance(value, ast.BinOp) and is_a_sum and code(value.left) == code(target):
        return Sink(_SIGNS[type(value.op)], target, value.right)
    is_added = isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add)
    if isinstance(value, ast.BinOp) and is_added and code(value.right) == code(target):
        return Sink("+", target, value.left)
    return Sink("=", target, value) if isinstance(target, ast.Subscript) else None


def _statement(sink: Sink) -> ast.stmt:
    target = code(sink.target)
    value = code(sink.value)
    if sink.kind in ("append", "extend"):
        return syntax.statements(f"{target}.{sink.kind}({value})")[0]
    if sink.kind == "=" or sink.is_in_place:
        return syntax.statements(f"{target} {sink.kind.strip('=')}= {value}")[0]
    return syntax.statements(f"{target} = {target} {sink.kind} {value}")[0]


def _without_branches(body: list[ast.stmt], batched: set[str], bound: set[str]) -> list[ast.stmt]:
    """Return the body with `torch.where` for each `if` on a batched value, where that can be."""
    found: list[ast.stmt] = []
    for number, statement in enumerate(body):
        if isinstance(statement, ast.If) and not syntax.names(statement.test) & batched:
            statement = _as_one_sink(statement) or statement
        elif isinstance(statement, ast.If):
            known = bound | syntax.assigned(found)
            if isinstance(statement.body[0], ast.Continue) and not statement.orelse:
                if chosen := _chosen(statement.test, [], body[number + 1 :], known):
                    return found + chosen
            elif chosen := _chosen(statement.test, statement.body, statement.orelse, known):
                found += chosen
                continue
        found.append(statement)
    return found


def _as_one_sink(branch: ast.If) -> ast.stmt | None:
    """Return `out.append(a if test else b)` for an `if` whose branches each only append."""
    yes, no = (_sink(body[0]) if len(body) == 1 else None for body in (branch.body, branch.orelse))
    if yes and no and (yes.kind, code(yes.target)) == (no.kind, code(no.target)):
        return _statement(replace(yes, value=ast.IfExp(branch.test, yes.value, no.value)))
    return None


def _chosen(
    test: ast.expr, yes: list[ast.stmt], no: list[ast.stmt], bound: set[str]
) -> list[ast.stmt] | None:
    def where(first: ast.expr, second: ast.expr) -> ast.expr:
        return expression(f"torch.where({condition}, {code(first)}, {code(second)})")

    def read(statement: ast.stmt) -> Sink | None:
        is_plain = isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name)
        if (sink := _sink(statement)) or not (is_plain and isinstance(statement, ast.Assign)):
            return sink
        return Sink("=", statement.targets[0], statement.value)

    condition = code(test) if isinstance(test, ast.Compare) else f"{syntax.atom(test)}.bool()"
    # Both branches are computed, so one that the test guards against a zero would give NaN.
    is_on_indices = all(
        isinstance(n, ast.Name) for n in ast.walk(test) if isinstance(n, ast.expr) and n is not test
    )
    may_be_nan = not is_on_indices and any(_MAY_NOT_BE_FINITE.search(code(s)) for s in (*yes, *no))
    if may_be_nan or syntax.assigned([*yes[:-1], *no[:-1]]) & syntax.names(test):
        return None
    found = []
    if yes and no:
        for ours, theirs in zip(map(read, yes), map(read, no), strict=False):
            if (
                ours
                and theirs
                and (ours.kind, code(ours.target)) == (theirs.kind, code(theirs.target))
            ):
                found.append(_statement(replace(ours, value=where(ours.value, theirs.value))))
        return found if len(found) == len(yes) == len(no) else None
    for sink in map(read, yes or no):
        if sink is None or not (sink.kind in "+-" or isinstance(sink.target, ast.Name)):
            return None
        if sink.kind in "+-" or code(sink.target) in bound:
            other = expression("0") if sink.kind in "+-" else expression(code(sink.target))
            sink = replace(
                sink, value=where(sink.value, other) if yes else where(other, sink.value)
            )
        elif sink.kind != "=":
            return None
        found.append(_statement(sink))
    return found


def merged(node: ast.Subscript) -> tuple[ast.expr, list[ast.expr]]:
    """Return the tensor and the indices of `x[i][:, j]`, as those of `x[i, :, j]`."""
    parts = syntax.indices(node)
    base = node.value
    while isinstance(base, ast.Subscript) and isinstance(base.slice, ast.Name | ast.Constant):
        parts.insert(0, base.slice)
        base = base.value
    return base, parts


def together(values: list[ast.expr]) -> ast.expr:
    return values[0] if len(values) == 1 else ast.Tuple(values, ast.Load())
