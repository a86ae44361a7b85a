"""The type of a built-in rewrite, and helpers that rewrites share."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.diagnose.recording import split
from outpace.job.patch import Edit
from outpace.patches.source import Node, Source, dotted, within
from outpace.verify.verdict import Level

Edits = Iterator[Edit]


@dataclass(frozen=True)
class Rewrite:
    name: str
    """Journals and experience hold it, so it never changes."""
    title: str
    """What the report calls it, as in "Fuse the optimizer's step"."""
    edits: Callable[[Source, Scene], Iterable[Edit]]
    saving: Callable[[Scene, float], float | None]
    """Estimates the share of an update saved, given the share of the lines that are changed.

    The estimates are model-written. A result of None leaves the estimate to the catalogue.
    """
    mechanism: str | None = None
    """Its key in the catalogue, if it has one. A job with a setting for that is not patched."""
    amounts: tuple[float, float] = (0, 1)
    """How much of the mechanism the job has without the patch, and with it."""
    group: str | None = None
    """A candidate has at most one patch of a group."""
    slow_start: bool = False
    """It makes every launch slower, as compiling does."""
    level: Level = "rounding"
    is_a_guess: bool = False
    """It may break code that the first updates do not run, so it must be rehearsed."""
    applies: Callable[[Iterable[Source], Scene], bool] = lambda sources, scene: True
    """A condition on all the files that ran, such as on a function's callers."""


def at(source: Source, locations: Iterable[str], kind: type[Node]) -> list[Node]:
    """Return the nodes of this kind that cover one of the locations, outer ones first."""
    lines = source.lines_at(locations)
    if not lines:
        return []
    return [node for node in source.all(kind) if not lines.isdisjoint(source.lines(node))]


def calls_to(node: cst.CSTNode, method: str) -> list[cst.Call]:
    calls = within(node, cst.Call)
    return [
        call
        for call in calls
        if isinstance(call.func, cst.Attribute) and call.func.attr.value == method
    ]


def optimizer_steps(node: cst.CSTNode) -> list[cst.Call]:
    """Return the calls of `step` that are not, by their name, a scheduler's."""
    return [call for call in calls_to(node, "step") if not re.search("sched|lr", dotted(call.func))]


def training_loops(source: Source, scene: Scene) -> list[cst.For | cst.While]:
    """Return the loops that ran and that hold a backward pass, outer ones first."""
    loops: list[cst.For | cst.While] = [
        *at(source, scene.active, cst.For),
        *at(source, scene.active, cst.While),
    ]
    return sorted((loop for loop in loops if calls_to(loop, "backward")), key=source.span)


def in_the_script(source: Source, scene: Scene) -> cst.CSTNode | None:
    """Return a node that ran, if this is the one file in which to make a global change.

    That is the script that trains, if it is the job's own.
    """
    ordered = sorted(scene.active, key=lambda at: (split(at)[2] != "<module>", split(at)))
    return next(iter(at(source, ordered[:1], cst.Name)), None)


def helper(source: Source, user: cst.CSTNode, code: str) -> Edit:
    """Return an edit that adds top-level code above the top-level statement that holds `user`."""
    return source.before([user, *source.ancestors(user)][-2], code.strip("\n") + "\n\n")
