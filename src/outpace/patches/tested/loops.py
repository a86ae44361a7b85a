"""Proposes versions of each costly Python loop that call fewer, larger operators."""

import ast
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator

from outpace.diagnose.profile import Scene
from outpace.patches import syntax
from outpace.patches.script import Script
from outpace.patches.tested import hoisting, selecting, tidying
from outpace.patches.tested.proposal import Proposal, TestedRewrite, Version
from outpace.patches.tested.vmapping import STACKED_WEIGHTS, NotBatchable, Vmapper

_MOST_VERSIONS = 10
_HELPERS = {"stacked_weights": STACKED_WEIGHTS, **selecting.HELPERS}
Statements = list[ast.stmt]


def _proposals(script: Script, scene: Scene) -> Iterator[Proposal]:
    for statement in dict.fromkeys(
        map(script.statement_at, sorted(script.source.lines_at(scene.loops)))
    ):
        if statement is None:
            continue
        bodies = {_text(body): body for body in _after_tidying(script, statement)}
        versions = [
            version
            for body in list(bodies.values())[:_MOST_VERSIONS]
            for version in _versions(script, statement, body)
        ]
        if versions:
            yield Proposal(script, statement, statement, versions)


def _text(body: Statements) -> str:
    return "\n".join(map(syntax.code, body))


def _after_tidying(script: Script, statement: ast.stmt) -> Iterator[Statements]:
    live = script.read_later(statement)
    if not isinstance(statement, ast.For):
        yield from _bodies(script, statement, live)
    elif joined := tidying.joined_once(statement, script.names()):
        before, loop, after = joined
        yield joined
        yield from ([before, *body, after] for body in _bodies(script, loop, live))
    else:
        others = script.outside_of(statement)
        yield from _bodies(script, tidying.without_scratch(statement, script.names(), others), live)


def _bodies(script: Script, statement: ast.stmt, live: set[str]) -> Iterator[Statements]:
    """Yield what may replace the statement, the fullest batching first."""
    ways: list[Callable[[], Statements]] = []
    if isinstance(statement, ast.For):
        ways += [
            functools.partial(Vmapper(script.names(), stacks).loop, statement, nested, set())
            for nested in (True, False)
            for stacks in (False, True)
        ]
        ways += [
            lambda: selecting.selected_once(statement, script.names()),
            lambda: hoisting.computed_ahead(statement, script.names(), live),
            lambda: hoisting.unbound(statement, script.names(), 0),
            lambda: hoisting.unbound(statement, script.names(), 1),
        ]
    elif isinstance(statement, ast.Assign | ast.AugAssign | ast.Return):
        ways += [functools.partial(_in_one_line, script, statement, s) for s in (False, True)]
    for way in ways:
        with contextlib.suppress(NotBatchable):
            yield way()
    for number, inner in enumerate(statement.body if isinstance(statement, ast.For) else ()):
        for body in _bodies(script, inner, live | syntax.names(statement)):
            new = copy.copy(statement)
            assert isinstance(new, ast.For)
            new.body = [*new.body[:number], *body, *new.body[number + 1 :]]
            yield [new]


def _in_one_line(script: Script, statement: ast.stmt, stacks_lists: bool) -> Statements:
    new = syntax.rewritten(statement, Vmapper(script.names(), stacks_lists).comprehension)
    if syntax.code(new) == syntax.code(statement):
        raise NotBatchable
    return [new]


def _versions(script: Script, statement: ast.stmt, body: Statements) -> Iterator[Version]:
    """Yield the version with this body, and also with the loops of the functions that it calls."""
    version = Version([script.replace(statement, statement, body)], script.importing("torch"))
    for name, definition in _HELPERS.items():
        if f"{name}(" in _text(body) + version.setup:
            version.other_edits.append(script.above(statement, definition))
            version.setup += definition
    yield version
    wider = copy.deepcopy(version)
    for function in script.tree.body if "vmap" in _text(body) else ():
        if isinstance(function, ast.FunctionDef) and function.name in syntax.names(*body):
            batched = copy.copy(function)
            batched.body = [new for old in function.body for new in _batched(script, old, wider)]
            wider.setup += f"\n{syntax.code(batched)}"
    if wider.other_edits != version.other_edits:
        yield wider


def _batched(script: Script, statement: ast.stmt, version: Version) -> Statements:
    """Return a called function's statement, batched if it can be, and add the edit to `version`."""
    if isinstance(statement, ast.For):
        with contextlib.suppress(NotBatchable):
            body = Vmapper(script.names(), stacks_lists=False).loop(statement, True, set())
            version.other_edits.append(script.replace(statement, statement, body))
            return body
    return [statement]


BATCH_LOOPS = TestedRewrite("batch_loops", "Batch Python loops", _proposals)
