"""Keeps a tensor that depends only on sizes and constants, in place of building it again."""

import ast
import itertools
import textwrap
from collections.abc import Iterator

from outpace.diagnose.profile import Scene
from outpace.patches import syntax
from outpace.patches.script import Script
from outpace.patches.syntax import code, expression
from outpace.patches.tested.proposal import Proposal, TestedRewrite, Version

_LIBRARIES = {"torch", "F", "np", "numpy", "math", "float", "int", "range"}
_FACTORIES = {"ones", "zeros", "full", "arange", "eye", "linspace", "tril_indices", "triu_indices"}


def _proposals(script: Script, scene: Scene) -> Iterator[Proposal]:
    wholly = script.source.lines_at(scene.wholly_constant)
    seen: set[ast.stmt] = set()
    for statement in map(script.statement_at, sorted(script.source.lines_at(scene.constants))):
        if not isinstance(statement, ast.Assign | ast.AugAssign | ast.Return) or statement in seen:
            continue
        body = script.siblings(statement)
        for is_constant, group in itertools.groupby(body, lambda line: _is_among(line, wholly)):
            run = list(group)
            if is_constant and statement in run:
                seen.update(run)
                yield from _of_statements(script, run)
        if statement not in seen:
            seen.add(statement)
            yield from _of_a_part(script, statement)


def _is_among(statement: ast.stmt, lines: set[int]) -> bool:
    own = range(statement.lineno, (statement.end_lineno or 0) + 1)
    return isinstance(statement, ast.Assign | ast.AugAssign) and not lines.isdisjoint(own)


def _of_statements(script: Script, run: list[ast.stmt]) -> Iterator[Proposal]:
    names = syntax.assigned(run) & script.read_later(run[-1])
    if (results := ", ".join(sorted(names))) and not _is_changed_later(script, run[-1], names):
        body = [*run, *syntax.statements(f"return {results}")]
        call, helper = _cached(script, results.partition(",")[0], body)
        yield _proposal(script, run, syntax.statements(f"{results} = {call}"), helper)


def _is_changed_later(script: Script, last: ast.stmt, names: set[str]) -> bool:
    """Return whether later code of the function may write into a tensor of these names."""
    later = [
        node
        for node in ast.walk(script.scope(last))
        if isinstance(node, ast.stmt) and node.lineno > (last.end_lineno or 0)
    ]
    summed = syntax.assigned(node for node in later if isinstance(node, ast.AugAssign))
    return bool(names & (syntax.changed(later) | summed))


def _of_a_part(script: Script, statement: ast.stmt) -> Iterator[Proposal]:
    if _is_changed_later(script, statement, syntax.assigned([statement])):
        return
    for node in ast.walk(statement):
        if isinstance(node, ast.expr) and _is_built_by_torch(node):
            call, helper = _cached(script, syntax.noun(node), [ast.Return(node)])
            new = syntax.substituted(statement, {code(node): expression(call)})
            yield _proposal(script, [statement], [new], helper)
            return


def _is_built_by_torch(node: ast.expr) -> bool:
    """Return whether the node is a chain of calls that starts from one like `torch.ones`."""
    call = syntax.method(node)
    if (
        isinstance(node, ast.Call)
        and call
        and code(node.func) == f"torch.{call[1]}"
        and call[1] in _FACTORIES
    ):
        return True
    return bool(call and _is_built_by_torch(call[0]))


def _cached(script: Script, noun: str, body: list[ast.stmt]) -> tuple[str, str]:
    """Return a call of a cached function with this body, and that function's definition."""
    names = script.names()
    own = syntax.assigned(body) | _LIBRARIES
    parameters: dict[str, str] = {}

    def change(node: ast.expr) -> ast.expr | None:
        is_a_value = isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
        if not is_a_value or syntax.names(node) & own or not syntax.names(node):
            return None
        wanted = node.attr if isinstance(node, ast.Attribute) else "size"
        if code(node) not in parameters:
            is_a_name = isinstance(node, ast.Name)
            taken = syntax.Names([*parameters.values(), *syntax.names(*body)])
            parameters[code(node)] = code(node) if is_a_name else taken.new(wanted)
        return expression(parameters[code(node)])

    lines = "\n".join(code(syntax.rewritten(statement, change)) for statement in body)
    name = names.new(f"cached_{noun}")
    # Training could not use a tensor that an evaluation had made in inference mode.
    header = "@functools.lru_cache(maxsize=16)\n@torch.inference_mode(False)\n"
    header += f"def {name}({', '.join(parameters.values())}):"
    return f"{name}({', '.join(parameters)})", f"{header}\n{textwrap.indent(lines, '    ')}"


def _proposal(script: Script, old: list[ast.stmt], new: list[ast.stmt], helper: str) -> Proposal:
    others = [
        *script.importing("functools"),
        *script.importing("torch"),
        script.above(old[0], helper),
    ]
    version = Version([script.replace(old[0], old[-1], new)], others, f"import functools\n{helper}")
    return Proposal(script, old[0], old[-1], [version])


CACHE_CONSTANTS = TestedRewrite("cache_constants", "Build constant tensors once", _proposals)
