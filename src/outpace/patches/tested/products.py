"""Applies a linear layer to rows before they are repeated or gathered, and not after.

A linear layer acts on the last dimension, so it commutes with whatever copies along the others.
On a concatenation, it is the sum of its parts' products.
"""

import ast
import copy
from collections.abc import Callable, Iterator

from outpace.diagnose.profile import Scene
from outpace.patches import syntax
from outpace.patches.script import Script
from outpace.patches.syntax import atom, code, expression
from outpace.patches.tested.proposal import Proposal, TestedRewrite, Version

_COPYING = {"repeat", "repeat_interleave", "tile", "expand", "index_select"}
_RESHAPING = {"view", "reshape", "unsqueeze", "contiguous", "flatten"}
_JOINING = {"cat", "concat"}


class _Origin:
    """Follows a tensor back through the copies and concatenations that make it."""

    def __init__(self, script: Script, statement: ast.stmt) -> None:
        self._script = script
        self._statement = statement
        self._body = script.siblings(statement)
        self.dropped: set[int] = set()
        self.inlined: list[ast.FunctionDef] = []

    def of(self, node: ast.expr, before: int) -> ast.expr | None:
        """Return the node with those steps written out, or None if nothing in it copies."""
        if isinstance(node, ast.Name):
            for index in reversed(range(before)):
                line = self._body[index]
                if node.id in syntax.written([line]):
                    is_plain = isinstance(line, ast.Assign) and code(line.targets[0]) == node.id
                    found = (
                        self.of(line.value, index)
                        if isinstance(line, ast.Assign) and is_plain
                        else None
                    )
                    self.dropped |= {index} if found else set()
                    return found
        if isinstance(node, ast.Call) and (returned := self._returned(node)):
            return self.of(returned, before)
        if (parts := _parts(node)) is None:
            return None
        origins = [self.of(part, before) for part in parts]
        if not (any(origins) or _copies(node)):
            return None
        return _with_parts(node, [new or old for new, old in zip(origins, parts, strict=True)])

    def _returned(self, call: ast.Call) -> ast.expr | None:
        """Return what a call of the file's own function gives, if that only assigns and returns."""
        name = code(call.func).removeprefix("self.")
        owner = self._script.parents.get(self._script.scope(self._statement))
        holder = owner if code(call.func).startswith("self.") else self._script.tree
        for function in getattr(holder, "body", ()):
            if (
                isinstance(function, ast.FunctionDef)
                and function.name == name
                and not call.keywords
            ):
                parameters = [each.arg for each in function.args.args if each.arg != "self"]
                values = dict(zip(parameters, call.args, strict=False))
                for line in function.body:
                    if isinstance(line, ast.Assign) and isinstance(line.targets[0], ast.Name):
                        values[line.targets[0].id] = syntax.substituted(line.value, values)
                    elif isinstance(line, ast.Return) and line.value:
                        self.inlined.append(function)
                        return syntax.substituted(line.value, values)
                    elif not isinstance(line, ast.Expr):
                        break
        return None


def _parts(node: ast.expr) -> list[ast.expr] | None:
    """Return the tensors that a step copies, reshapes or joins, or None for any other node."""
    if isinstance(node, ast.Subscript):
        return [node.value] if _copies(node) else None
    call = syntax.method(node)
    if call and call[1] in _JOINING and isinstance(call[0], ast.List | ast.Tuple):
        return call[0].elts
    return [call[0]] if call and call[1] in _COPYING | _RESHAPING else None


def _copies(node: ast.expr) -> bool:
    if isinstance(node, ast.Subscript):
        parts = [part for part in syntax.indices(node) if not isinstance(part, ast.Slice)]
        return len(parts) == 1 and not isinstance(parts[0], ast.Constant | ast.UnaryOp)
    return bool((call := syntax.method(node)) and call[1] in _COPYING)


def _with_parts(node: ast.expr, parts: list[ast.expr]) -> ast.expr:
    new = copy.deepcopy(node)
    if isinstance(new, ast.Subscript):
        new.value = parts[0]
    elif isinstance(new, ast.Call) and isinstance(new.func, ast.Attribute):
        if new.func.attr in _JOINING:
            new.args[0] = ast.List(parts, ast.Load())
        elif code(new.func.value) == "torch":
            new.args[0] = parts[0]
        else:
            new.func.value = parts[0]
    return new


def _has_copies(node: ast.expr) -> bool:
    return _copies(node) or any(map(_has_copies, _parts(node) or ()))


def _pushed(
    node: ast.expr, product: Callable[[ast.expr], ast.expr], width: str, broadcasts: bool
) -> ast.expr:
    """Return the steps with `product` applied to each tensor that they start from."""
    if not _has_copies(node):
        return product(node)
    parts = [_pushed(part, product, width, broadcasts) for part in _parts(node) or ()]
    name = call[1] if (call := syntax.method(node)) else ""
    if name in _JOINING:
        return expression(" + ".join(map(code, parts)))
    if broadcasts and name in ("repeat", "expand"):
        return parts[0]
    new = _with_parts(node, parts)
    if isinstance(new, ast.Call) and name in ("view", "reshape", "expand") and new.args:
        sizes = new.args[-1].elts if isinstance(new.args[-1], ast.Tuple) else new.args
        sizes[-1] = expression("-1" if name == "expand" else width)
    return new


def _layers(node: ast.AST) -> Iterator[tuple[ast.expr, str, str]]:
    """Yield each reading of the node as a linear layer: its input, its owner, and its form."""
    call = syntax.method(node)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        yield node.left, atom(node.right), "matrix"
    elif call and call[1] in ("matmul", "mm") and len(call[2]) == 1:
        yield call[0], atom(call[2][0]), "matrix"
    elif isinstance(node, ast.Call) and syntax.root(node.func) == "self" and len(node.args) == 1:
        yield node.args[0], code(node.func), "layer"
        yield node.args[0], code(node.func), "sequence"


def _new_code(
    origin: ast.expr, owner: str, use: str, names: syntax.Names, broadcasts: bool
) -> tuple[list[str], ast.expr]:
    """Return the lines that split the weights, and what replaces the layer's call."""
    layer = f"{owner}[0]" if use == "sequence" else owner
    width = f"{owner}.size(-1)" if use == "matrix" else f"{layer}.out_features"
    lines = []
    inputs: list[str] = []
    weights: list[str] = []

    def product(rows: ast.expr) -> ast.expr:
        name = code(rows) if isinstance(rows, ast.Name | ast.Attribute) else names.new("rows")
        if name != code(rows):
            lines.append(f"{name} = {code(rows)}")
        inputs.append(name)
        weights.append(names.new("weight_part"))
        if use == "matrix":
            return expression(f"{name} @ {weights[-1]}")
        bias = f", {layer}.bias" if len(weights) == 1 else ""
        return expression(f"torch.nn.functional.linear({name}, {weights[-1]}{bias})")

    result = _pushed(origin, product, width, broadcasts)
    sizes = ", ".join(f"{name}.size(-1)" for name in inputs)
    whole, dimension = (owner, 0) if use == "matrix" else (f"{layer}.weight", 1)
    split = f".split([{sizes}], {dimension})" if len(weights) > 1 else ""
    lines.append(f"{', '.join(weights)} = {whole}{split}")
    return lines, expression(f"{owner}[1:]({code(result)})") if use == "sequence" else result


def _proposals(script: Script, scene: Scene) -> Iterator[Proposal]:
    for statement in dict.fromkeys(
        map(script.statement_at, sorted(script.source.lines_at(scene.copies)))
    ):
        if not isinstance(statement, ast.Assign | ast.Return):
            continue
        body = script.siblings(statement)
        for node in ast.walk(statement):
            versions = []
            first = body.index(statement)
            for rows, owner, use in _layers(node):
                origin = _Origin(script, statement)
                if (steps := origin.of(rows, body.index(statement))) is None:
                    continue
                first = min([first, *origin.dropped])
                for broadcasts in (True, False):
                    lines, result = _new_code(steps, owner, use, script.names(), broadcasts)
                    new = syntax.substituted(statement, {code(node): result})
                    edits = [script.replace(body[n], body[n], []) for n in sorted(origin.dropped)]
                    lines_then = [*syntax.statements("\n".join(lines)), new]
                    edits.append(script.replace(statement, statement, lines_then))
                    others = [*script.importing("torch"), *script.without_unused(origin.inlined)]
                    versions.append(Version(edits, others))
            if versions:
                yield Proposal(script, body[first], statement, versions)


PRODUCT_FIRST = TestedRewrite(
    "product_first", "Apply a linear layer before its input is repeated", _proposals
)
