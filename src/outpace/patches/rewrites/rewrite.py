"""What a built-in rewrite is, and what it is given."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.diagnose.recording import split
from outpace.job.patch import Edit
from outpace.patches.source import Node, Source, dotted, within

Edits = Iterator[Edit]


@dataclass(frozen=True)
class Rewrite:
    name: str
    title: str
    edits: Callable[[Source, Scene], Iterable[Edit]]
    saving: Callable[[Scene, float], float | None]
    """The share of an update that it is expected to save, given that of the lines it changes: a model-written estimate.
    None leaves the estimate to the catalogue."""
    mechanism: str | None = None
    amounts: tuple[float, float] = (0, 1)
    group: str | None = None
    slow_start: bool = False


def lines_in(source: Source, places: Iterable[str]) -> set[int]:
    return {line for file, line, _ in map(split, places) if file == source.name}


def at(source: Source, places: Iterable[str], kind: type[Node]) -> list[Node]:
    """The nodes of that kind which cover one of the places, outer ones first."""
    lines = lines_in(source, places)
    return [node for node in source.all(kind) if not lines.isdisjoint(source.lines(node))] if lines else []


def calls_to(node: cst.CSTNode, method: str) -> list[cst.Call]:
    calls = within(node, cst.Call)
    return [call for call in calls if isinstance(call.func, cst.Attribute) and call.func.attr.value == method]


def optimizer_steps(node: cst.CSTNode) -> list[cst.Call]:
    """Return the calls of `step` that are not, by their name, a scheduler's."""
    return [call for call in calls_to(node, "step") if not re.search("sched|lr", dotted(call.func))]


def training_loops(source: Source, scene: Scene) -> list[cst.For | cst.While]:
    """The loops that ran a backward pass, outer ones first."""
    loops: list[cst.For | cst.While] = [*at(source, scene.active, cst.For), *at(source, scene.active, cst.While)]
    return sorted((loop for loop in loops if calls_to(loop, "backward")), key=source.span)


def helper(source: Source, user: cst.CSTNode, code: str) -> Edit:
    """A new top-level definition, above the one that uses it."""
    return source.before([user, *source.ancestors(user)][-2], code.strip("\n") + "\n\n")
