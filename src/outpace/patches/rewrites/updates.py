"""Runs each step of a hand-written update on all parameters at once, with `torch._foreach_`."""

import ast
import contextlib
import copy

from outpace.diagnose.profile import Scene
from outpace.patches import syntax
from outpace.patches.rewrites.rewrite import Edits, Rewrite
from outpace.patches.script import Script
from outpace.patches.source import Source
from outpace.patches.syntax import code, expression

_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_FACTORS = {"add": "alpha", "sub": "alpha", "addcmul": "value", "addcdiv": "value"}
"""The keyword of each operation's scalar factor."""
_ELEMENTWISE = {*_OPERATORS.values(), *_FACTORS, "sqrt", "sign", "abs", "lerp", "copy", "zero"}


class _NotElementwise(Exception):
    pass


class _Translator:
    """Turns statements on one parameter's tensors into statements on lists of them."""

    def __init__(self, loop: ast.For, names: syntax.Names) -> None:
        self._names = names
        self._varying = syntax.assigned([loop])
        self._tensors = {
            code(_without_data(call[0]))
            for node in ast.walk(loop)
            if (call := syntax.method(node)) and call[1].removesuffix("_") in _ELEMENTWISE
        } - {"math", "np"}
        self._tensors |= {
            code(part)
            for node in ast.walk(loop)
            if isinstance(node, ast.Attribute) and node.attr == "grad"
            for part in (node, node.value)
        }
        self._lists: dict[str, str] = {}
        self.collected: dict[str, str] = {}
        """Each list that the loop must fill, and the code of an iteration's item."""
        self.lines: list[str] = []

    @property
    def read(self) -> set[str]:
        return syntax.names(*map(expression, self.collected.values()))

    def has_tensors(self, node: ast.AST) -> bool:
        return any(code(n) in self._tensors for n in ast.walk(node) if isinstance(n, ast.expr))

    def is_a_tensor(self, node: ast.expr) -> bool:
        if isinstance(node, ast.BinOp):
            return self.is_a_tensor(node.left) or self.is_a_tensor(node.right)
        call = syntax.method(node)
        if call and call[1].removesuffix("_") in (*_ELEMENTWISE, "float", "clone", "detach"):
            return self.is_a_tensor(call[0])
        return code(_without_data(node)) in self._tensors

    def note(self, statement: ast.stmt) -> None:
        """Learn of the tensors that a statement names, as in `grad = p.grad.data`."""
        if isinstance(statement, ast.Assign) and self.is_a_tensor(statement.value):
            self._tensors.add(code(statement.targets[0]))

    def translate(self, statement: ast.stmt) -> None:
        if isinstance(statement, ast.Expr):
            changed = self._value(statement.value)
            is_a_list = changed in self._lists.values()
            if not (is_a_list and self.lines and f"_({changed}" in self.lines[-1]):
                raise _NotElementwise
        elif isinstance(statement, ast.AugAssign) and type(statement.op) in _OPERATORS:
            name = _OPERATORS[type(statement.op)]
            self._called(f"{name}_", statement.target, [statement.value], {})
        elif isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            value = self._value(statement.value)
            self.note(statement)
            name = self._lists[statement.targets[0].id] = self._list_name(statement.targets[0])
            self.lines.append(f"{name} = {value}")
        elif isinstance(statement, ast.If) and not statement.orelse:
            if self._varies(statement.test) or syntax.assigned(statement.body):
                raise _NotElementwise
            start = len(self.lines)
            for inner in statement.body:
                self.translate(inner)
            inside = [f"    {line}" for line in self.lines[start:]]
            self.lines[start:] = [f"if {code(statement.test)}:", *inside]
        else:
            raise _NotElementwise

    def _varies(self, node: ast.expr) -> bool:
        return bool(syntax.names(node) & self._varying)

    def _list_name(self, node: ast.expr) -> str:
        word = node.attr if isinstance(node, ast.Attribute) else syntax.noun(node)
        return self._names.new(f"{word}_list")

    def _value(self, node: ast.expr) -> str:
        """Return the code of the node's values for all parameters, or of their common value."""
        node = _without_data(node)
        call = syntax.method(node)
        if not self._varies(node):
            return code(node)
        if isinstance(node, ast.BinOp) and self.has_tensors(node) and type(node.op) in _OPERATORS:
            name = _OPERATORS[type(node.op)]
            if self.has_tensors(node.left):
                return self._called(name, node.left, [node.right], {})
            if name in ("add", "mul"):
                return self._called(name, node.right, [node.left], {})
        if isinstance(node, ast.Call) and call and self.has_tensors(call[0]):
            keywords = {keyword.arg or "": keyword.value for keyword in node.keywords}
            return self._called(call[1], call[0], call[2], keywords)
        if self.has_tensors(node) and code(node) not in self._tensors:
            raise _NotElementwise
        if code(node) not in self._lists:
            self._lists[code(node)] = self._list_name(node)
            self.collected[self._lists[code(node)]] = code(node)
        return self._lists[code(node)]

    def _called(
        self, name: str, tensor: ast.expr, others: list[ast.expr], keywords: dict[str, ast.expr]
    ) -> str:
        keyword = _FACTORS.get(name.removesuffix("_"))
        if name.removesuffix("_") not in _ELEMENTWISE or keywords.keys() - {keyword}:
            raise _NotElementwise
        factor = keywords.get(keyword or "")
        if keyword and len(others) == (2 if keyword == "alpha" else 3):  # as in `add_(lr, grad)`
            factor, *others = others
        if factor and keyword == "alpha" and self._varies(factor):
            others = [ast.BinOp(others[0], ast.Mult(), factor)]
            factor = None
        arguments = [self._value(node) for node in (tensor, *others)]
        if factor:
            arguments.append(("alpha=" if keyword == "alpha" else "") + self._value(factor))
        if not name.endswith("_"):
            return f"torch._foreach_{name}({', '.join(arguments)})"
        if not arguments[0].isidentifier():  # a temporary result, as in `v.sqrt().add_(eps)`
            return f"torch._foreach_{name[:-1]}({', '.join(arguments)})"
        self.lines.append(f"torch._foreach_{name}({', '.join(arguments)})")
        return arguments[0]


def _without_data(node: ast.expr) -> ast.expr:
    return node.value if isinstance(node, ast.Attribute) and node.attr == "data" else node


def _changes_a_tensor(statement: ast.stmt, translator: _Translator) -> bool:
    for node in ast.walk(statement):
        call = syntax.method(node)
        if call and call[1].endswith("_") and translator.is_a_tensor(call[0]):
            return True
        if isinstance(node, ast.AugAssign) and translator.is_a_tensor(node.target):
            return True
    return False


def _with_lists(loop: ast.For, names: syntax.Names) -> list[ast.stmt]:
    """Return a loop that only collects the tensors, and then the calls on them."""
    translator = _Translator(loop, names)
    kept: list[ast.stmt] = []
    for statement in loop.body:
        if not (translator.lines or _changes_a_tensor(statement, translator)):
            translator.note(statement)
            kept.append(statement)
        elif any(isinstance(node, ast.Continue) for node in ast.walk(statement)):
            raise _NotElementwise  # it would also skip the steps before it
        elif translator.has_tensors(statement):
            translator.translate(statement)
        elif syntax.written([statement]) & translator.read:
            raise _NotElementwise  # the lists would get the later value
        else:
            kept.append(statement)
    carried = syntax.read_first(loop.body) & syntax.assigned(loop.body) - syntax.names(loop.target)
    if not translator.lines or carried or loop.orelse or syntax.leaves_the_loop(loop.body):
        raise _NotElementwise
    collecting = copy.copy(loop)
    appends = [f"{name}.append({item})" for name, item in translator.collected.items()]
    collecting.body = [*kept, *syntax.statements("\n".join(appends))]
    lines = [f"{name} = []" for name in translator.collected]
    lines += [code(collecting), f"if {next(iter(translator.collected))}:"]
    lines += ["    with torch.no_grad():", *(f"        {line}" for line in translator.lines)]
    return syntax.statements("\n".join(lines))


def _for_all_parameters(source: Source, scene: Scene) -> Edits:
    if scene.device == "cpu":  # where these calls only loop over the tensors
        return
    script = Script(source)
    active = source.lines_at(scene.active)
    for loop in ast.walk(script.tree):
        if not isinstance(loop, ast.For) or ".grad" not in code(loop):
            continue
        is_innermost = sum(isinstance(node, ast.For) for node in ast.walk(loop)) == 1
        ran = not active.isdisjoint(range(loop.lineno, (loop.end_lineno or 0) + 1))
        if is_innermost and ran and not syntax.assigned([loop]) & script.read_later(loop):
            with contextlib.suppress(_NotElementwise):
                yield script.replace(loop, loop, _with_lists(loop, script.names()))
                yield from script.importing("torch")


FOREACH_UPDATE = Rewrite(
    "foreach_update",
    "Update all parameters with one call for each step",
    _for_all_parameters,
    lambda scene, share: 0.6 * max(share, scene.phase_shares.get("optimizer", 0.0)),
)
