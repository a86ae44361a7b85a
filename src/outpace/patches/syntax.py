"""Reads and builds Python syntax trees."""

import ast
import copy
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

Tree = TypeVar("Tree", bound=ast.AST)
Change = Callable[[ast.expr], ast.expr | None]
_SCOPES = (ast.FunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def code(node: ast.AST) -> str:
    return ast.unparse(ast.fix_missing_locations(node))


def expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def statements(text: str) -> list[ast.stmt]:
    return ast.parse(text).body


def function(name: str, parameters: Iterable[str], body: list[ast.stmt]) -> ast.stmt:
    (definition,) = statements(f"def {name}({', '.join(parameters)}): pass")
    assert isinstance(definition, ast.FunctionDef)
    definition.body = body
    return definition


def atom(node: ast.expr) -> str:
    """Return the node's code, in parentheses where it needs them before a dot or a bracket."""
    is_plain = isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript)
    return code(node) if is_plain else f"({code(node)})"


def names(*nodes: ast.AST) -> set[str]:
    return {inner.id for node in nodes for inner in ast.walk(node) if isinstance(inner, ast.Name)}


def events(node: ast.AST) -> Iterator[tuple[str, bool]]:
    """Yield each name that the code uses, in the order of running, and whether it is assigned."""
    if isinstance(node, ast.Name):
        yield node.id, isinstance(node.ctx, ast.Store)
    elif isinstance(node, _SCOPES + _COMPREHENSIONS):
        own = {inner.arg for inner in ast.walk(node) if isinstance(inner, ast.arg)}
        uses = [use for child in ast.iter_child_nodes(node) for use in events(child)]
        own |= {name for name, is_assigned in uses if is_assigned}
        yield from (use for use in uses if use[0] not in own)
        if isinstance(node, ast.FunctionDef):
            yield node.name, True
    else:
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.AugAssign):
            yield from ((name, False) for name in names(node.target))
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value:
            children.sort(key=lambda child: child is not node.value)
        elif isinstance(node, ast.For):
            children.sort(key=lambda child: child is not node.iter)
        yield from (use for child in children for use in events(child))


def assigned(nodes: Iterable[ast.AST]) -> set[str]:
    return {name for node in nodes for name, is_assigned in events(node) if is_assigned}


def read_first(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names that the code reads before it assigns them."""
    first: dict[str, bool] = {}
    for name, is_assigned in (use for node in nodes for use in events(node)):
        first.setdefault(name, is_assigned)
    return {name for name, is_assigned in first.items() if not is_assigned}


def changed(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the names whose values the code may change in place."""
    found = set()
    for inner in (inner for node in nodes for inner in ast.walk(node)):
        if isinstance(inner, ast.Subscript) and isinstance(inner.ctx, ast.Store):
            found.add(root(inner))
        elif (call := method(inner)) and (call[1] in ("append", "extend") or call[1].endswith("_")):
            found.add(root(call[0]))
    return found - {""}


def written(nodes: Sequence[ast.AST]) -> set[str]:
    """Return the names that the code assigns, or may change in place."""
    return assigned(nodes) | changed(nodes)


def leaves_the_loop(body: Iterable[ast.stmt]) -> bool:
    leaving = (ast.Break, ast.Return, ast.Yield)
    return any(isinstance(node, leaving) for statement in body for node in ast.walk(statement))


def can_run_ahead(loop: ast.For, length: int) -> bool:
    """Return whether the body's first statements can run for all iterations before the others."""
    first = loop.body[:length]
    later = written(loop.body)
    needed = read_first([loop.iter]) | read_first(first) - names(loop.target)
    has_effects = any(isinstance(n, ast.Expr) for statement in first for n in ast.walk(statement))
    return not (loop.orelse or leaves_the_loop(loop.body) or has_effects or needed & later)


def root(node: ast.expr) -> str:
    """Return the `a` of `a[i][j]` or `a.data`, or an empty string."""
    while isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else ""


def method(node: ast.AST) -> tuple[ast.expr, str, list[ast.expr]] | None:
    """Return the tensor, name and arguments of `x.name(...)` or of `torch.name(x, ...)`."""
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)):
        return None
    if code(node.func.value) == "torch" and node.args:
        return node.args[0], node.func.attr, node.args[1:]
    return node.func.value, node.func.attr, node.args


def indices(node: ast.Subscript) -> list[ast.expr]:
    return list(node.slice.elts) if isinstance(node.slice, ast.Tuple) else [node.slice]


def subscript(value: ast.expr, parts: list[ast.expr]) -> ast.Subscript:
    return ast.Subscript(value, parts[0] if len(parts) == 1 else ast.Tuple(parts), ast.Load())


def rewritten(tree: Tree, change: Change) -> Tree:
    """Return a copy in which `change` has replaced expressions, the outermost first."""

    class Changer(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            found = change(node) if isinstance(node, ast.expr) else None
            return found or self.generic_visit(node)

    return Changer().visit(copy.deepcopy(tree))  # type: ignore[return-value]


def substituted(tree: Tree, values: dict[str, ast.expr]) -> Tree:
    """Return a copy in which each expression whose code is a key is replaced by its value."""

    def change(node: ast.expr) -> ast.expr | None:
        is_read = not isinstance(getattr(node, "ctx", None), ast.Store)
        return values.get(code(node)) if is_read else None

    return rewritten(tree, change)


class Names:
    """Gives names that the file does not use yet."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)

    def new(self, wanted: str) -> str:
        name = wanted
        number = 1
        while name in self._taken:
            number += 1
            name = f"{wanted}_{number}"
        self._taken.add(name)
        return name


def noun(node: ast.expr) -> str:
    """Return a word for an expression: `x` for `self.x[i]`, and `layer` for `self.layer(x)`."""
    words = re.findall(r"[A-Za-z_]\w*", code(node))
    return next((word for word in words if word not in ("self", "torch", "F")), "value")
