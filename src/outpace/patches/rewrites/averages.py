"""Updates a moving average or a target network with one call for all its tensors.

The loop's formula is evaluated on numbers, so its arrangement does not matter.
"""

import ast
import math
import zlib

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at
from outpace.patches.source import Source, dotted

_SIGNS = {ast.Add: 1, ast.Sub: -1}


class _Formula:
    """Runs a loop's body with a number for each tensor. Raises ValueError for other code."""

    def __init__(self, tensors: dict[str, float]) -> None:
        self.tensors = tensors
        self.scalars: dict[str, float] = {}

    def run(self, statement: ast.stmt) -> None:
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Attribute):
            self.tensors[self._tensor(statement.targets[0])] = self._value(statement.value)
        elif isinstance(statement, ast.Expr):
            self._value(statement.value)
        else:
            raise ValueError

    def _tensor(self, node: ast.expr) -> str:
        if isinstance(node, ast.Attribute) and node.attr == "data":
            return self._tensor(node.value)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            return self._tensor(node.func.value)
        if isinstance(node, ast.Name) and node.id in self.tensors:
            return node.id
        raise ValueError

    def _value(self, node: ast.expr) -> float:
        names = {inner.id for inner in ast.walk(node) if isinstance(inner, ast.Name)}
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            return self._called(node, node.func)
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
            value = self._value(node.left) * self._value(node.right)
        elif isinstance(node, ast.BinOp) and type(node.op) in _SIGNS:
            value = self._value(node.left) + _SIGNS[type(node.op)] * self._value(node.right)
        elif isinstance(node, ast.Constant) and isinstance(node.value, int | float):
            value = node.value
        elif names & self.tensors.keys():
            return self.tensors[self._tensor(node)]
        else:
            value = zlib.crc32(ast.unparse(node).encode()) / 2**32
        if not names & self.tensors.keys():
            self.scalars[ast.unparse(node)] = value
        return value

    def _called(self, call: ast.Call, method: ast.Attribute) -> float:
        own = self._value(method.value)
        given = [self._value(node) for node in (*call.args, *(k.value for k in call.keywords))]
        if method.attr == "detach":
            return own
        if method.attr == "lerp_" and len(given) == 2:
            value = own + given[1] * (given[0] - own)
        elif method.attr in ("copy_", "mul_", "add_") and given:
            product = math.prod(given)
            value = {"copy_": product, "mul_": own * product, "add_": own + product}[method.attr]
        else:
            raise ValueError
        self.tensors[self._tensor(method.value)] = value
        return value


def _weight(body: list[ast.stmt], average: str, other: str) -> str | None:
    """Return the code of `w`, if the body moves `average` by `w` of the way to `other`."""
    found = []
    for start, end in ((0.0, 1.0), (0.7, -1.3)):
        formula = _Formula({average: start, other: end})
        try:
            for statement in body:
                formula.run(statement)
        except ValueError:
            return None
        weight = (formula.tensors[average] - start) / (end - start)
        matching = {code for code, value in formula.scalars.items() if math.isclose(value, weight)}
        found.append(matching if formula.tensors[other] == end else set())
    return min(found[0] & found[1], key=len, default=None)


def _with_one_call(source: Source, scene: Scene) -> Edits:
    for loop in at(source, scene.active, cst.For):
        is_zipped = isinstance(loop.iter, cst.Call) and dotted(loop.iter.func) == "zip"
        if not (
            is_zipped and isinstance(loop.iter, cst.Call) and isinstance(loop.target, cst.Tuple)
        ):
            continue
        names = [dotted(element.value) for element in loop.target.elements]
        lists = dict(zip(names, (source.code(a.value) for a in loop.iter.args), strict=False))
        parsed = ast.parse(source.module.code_for_node(loop)).body[0]
        assert isinstance(parsed, ast.For)
        for average, other in (names, names[::-1]) if len(lists) == len(names) == 2 else ():
            if weight := _weight(parsed.body, average, other):
                torch, imports = source.spell("torch")
                arguments = f"list({lists[average]}), list({lists[other]}), {weight}"
                call = f"{torch}._foreach_lerp_({arguments})"
                lines = source.lines(loop)
                new = f"with {torch}.no_grad():\n    {call}"
                yield from imports
                yield source.replace_numbered(lines[0], lines[-1], source.indent(loop), new)


FOREACH_AVERAGE = Rewrite(
    "foreach_average",
    "Update the moving average with one call",
    _with_one_call,
    lambda scene, share: 0.7 * share,
)
