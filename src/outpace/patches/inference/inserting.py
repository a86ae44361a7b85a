"""Copies a helper into one of the job's files, and calls it before a call of the model."""

import ast
import functools
from importlib import resources

import libcst as cst

from outpace.diagnose.recording import split
from outpace.job.patch import Edit, lines_of
from outpace.patches import syntax
from outpace.patches.rewrites.rewrite import helper
from outpace.patches.source import Source
from outpace.verify.inference.evidence import Caller

_HELPERS = "outpace.patches.inference.helpers"


@functools.cache
def _definitions() -> dict[str, tuple[str, list[str]]]:
    """Return each helper's code with its imports, and the names of the helpers that it calls."""
    found = {}
    for file in resources.files(_HELPERS).iterdir():
        text = file.read_text(encoding="utf-8") if file.name.endswith(".py") else ""
        body = ast.parse(text).body
        imports = [node for node in body if isinstance(node, ast.Import | ast.ImportFrom)]
        own = [node for node in imports if _HELPERS in ast.unparse(node)]
        header = "".join(f"{ast.unparse(node)}\n" for node in imports if node not in own)
        for node in body:
            if isinstance(node, ast.FunctionDef):
                first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
                code = "".join(lines_of(text)[first - 1 : node.end_lineno])
                called = [alias.name for each in own for alias in each.names]
                found[node.name] = (f"{header}\n\n{code}\n", called)
    return found


def definitions(source: Source, user: cst.CSTNode, name: str) -> list[Edit] | None:
    """Return the edits that define a helper above its user, or None if its name is taken."""
    names = [*_definitions()[name][1], name]
    if not all(map(source.is_free, names)):
        return None
    return [helper(source, user, "\n" + _definitions()[each][0] + "\n") for each in names]


def statement_at(source: Source, caller: Caller) -> cst.CSTNode | None:
    """Return the innermost statement of a block that holds the caller's line."""
    line = split(caller.location)[1]
    statements = [
        node
        for node in source.nodes
        if isinstance(node, cst.BaseStatement) and line in source.lines(node)
    ]
    # An `elif` is no statement of a block.
    placed = [s for s in statements if isinstance(source.parent(s), cst.IndentedBlock | cst.Module)]
    return placed[-1] if placed else None


def parsed(source: Source, statement: cst.CSTNode) -> ast.stmt:
    return ast.parse(source.module.code_for_node(statement)).body[0]


def loops_around(source: Source, statement: cst.CSTNode, model: str) -> list[cst.CSTNode]:
    """Return the function's loops around the statement in which the model stays the same.

    The innermost comes first.
    """
    names = syntax.names(syntax.expression(model))
    loops: list[cst.CSTNode] = []
    for outer in source.ancestors(statement):
        if isinstance(outer, cst.FunctionDef | cst.ClassDef):
            break
        if isinstance(outer, cst.For | cst.While):
            if names & syntax.assigned([parsed(source, outer)]):
                break
            loops.append(outer)
    return loops


def prepared(source: Source, caller: Caller, name: str) -> list[Edit] | None:
    """Return the edits that call the helper `name` on the model, before the loops that use it."""
    statement = statement_at(source, caller)
    if statement is None or not caller.model:
        return None
    is_bound_there = syntax.names(syntax.expression(caller.model)) & _bound(source, statement)
    if is_bound_there:
        return None
    first = [statement, *loops_around(source, statement, caller.model)][-1]
    defining = definitions(source, statement, name)
    return defining and [*defining, source.before(first, f"{name}({caller.model})")]


def _bound(source: Source, statement: cst.CSTNode) -> set[str]:
    """Return the names that exist only inside the statement: a comprehension's, or a lambda's."""
    nodes = list(ast.walk(parsed(source, statement)))
    targets = [node.target for node in nodes if isinstance(node, ast.comprehension)]
    return syntax.names(*targets) | {node.arg for node in nodes if isinstance(node, ast.arg)}
