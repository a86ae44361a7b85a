"""Finds names that Python code reads before they are defined, so that no rewrite adds one."""

import ast
import builtins
import warnings
from collections import Counter
from collections.abc import Iterator

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


def newly_undefined(before: str, after: str) -> set[str]:
    """Return the names that are read before they are defined more often in `after` than `before`.

    A name that only a function sets, through `global`, is not defined for the module's own lines.
    For syntax newer than this Python, the result is empty.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            old, new = (ast.parse(text.removeprefix("\ufeff")) for text in (before, after))
    except SyntaxError:
        return set()
    known = _undefined_reads(old)
    defined = {name for name, _ in filter(None, map(_definition, ast.walk(old)))}
    from_elsewhere = known.keys() - defined  # as `import *` gives them
    return (_undefined_reads(new) - known).keys() - from_elsewhere


def _undefined_reads(module: ast.Module) -> Counter[str]:
    set_by_functions = {
        name for node in ast.walk(module) if isinstance(node, ast.Global) for name in node.names
    }
    return Counter(_undefined(module, set(vars(builtins)), set_by_functions))


def _undefined(scope: ast.AST, outer: set[str], set_by_functions: set[str]) -> Iterator[str]:
    nodes = list(_own_nodes(scope))
    declared = {
        name for node in nodes if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names
    }
    first_lines: dict[str, int] = {}
    for name, line in filter(None, map(_definition, nodes)):
        first_lines[name] = min(line, first_lines.get(name, line))
    # A function's local hides the outer name on every line, also before it is assigned.
    visible = outer - (first_lines.keys() - declared) if isinstance(scope, _FUNCTIONS) else outer
    for node in nodes:
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id not in visible:
            first = first_lines.get(node.id)
            if first is None or (first > node.lineno and not isinstance(scope, _COMPREHENSIONS)):
                yield node.id
        elif isinstance(node, (*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef)):
            is_method = isinstance(scope, ast.ClassDef) and isinstance(node, _FUNCTIONS)
            own = set() if is_method else set(first_lines)
            yield from _undefined(node, outer | own | set_by_functions, set_by_functions)


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes that run in this scope.

    Of an inner scope, these are only its own node and its decorators.
    """
    decorators = getattr(scope, "decorator_list", [])
    pending = [node for node in ast.iter_child_nodes(scope) if node not in decorators]
    while pending:
        yield (node := pending.pop())
        is_scope = isinstance(node, (*_FUNCTIONS, *_COMPREHENSIONS, ast.ClassDef))
        pending += getattr(node, "decorator_list", []) if is_scope else ast.iter_child_nodes(node)


def _definition(node: ast.AST) -> tuple[str, int] | None:
    """Return the name that a node binds, and its line."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id, node.lineno
    if isinstance(node, ast.arg):
        return node.arg, 0
    if isinstance(node, ast.alias):
        return node.asname or node.name.partition(".")[0], node.lineno
    if (
        isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler)
        and node.name
    ):
        return node.name, node.lineno
    return None
