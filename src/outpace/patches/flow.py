"""Follows local names through the statements of one block, so that several can be merged."""

import functools
import math
from collections.abc import Collection, Iterable

import libcst as cst

from outpace.patches.source import Expression, Source, dotted, walk, within

Use = tuple[Expression, int]
"""An expression, and the index of the statement in which it stands."""


def reads(source: Source, node: cst.CSTNode) -> list[cst.Name]:
    """Return the names that are read inside the node."""

    def is_read(name: cst.Name) -> bool:
        parent = source.parent(name)
        if isinstance(parent, cst.Attribute | cst.Arg):
            return parent.value is name
        return not isinstance(parent, cst.AssignTarget | cst.Param)

    return list(filter(is_read, within(node, cst.Name)))


@functools.lru_cache(maxsize=1 << 14)
def writes(statement: cst.CSTNode) -> frozenset[str]:
    """Return the names that the statement may bind or change in place."""
    targets: list[cst.CSTNode] = []
    for node in walk(statement):
        if isinstance(
            node,
            cst.AssignTarget | cst.AugAssign | cst.AnnAssign | cst.For | cst.NamedExpr | cst.Del,
        ):
            targets.append(node.target)
        elif isinstance(node, cst.AsName):
            targets.append(node.name)
        elif (
            isinstance(node, cst.Call)
            and isinstance(node.func, cst.Attribute)
            and node.func.attr.value[-1] == "_"
        ):
            targets.append(node.func.value)
    return frozenset(name for target in targets for name in _roots(target))


def _roots(target: cst.CSTNode) -> list[str]:
    if isinstance(target, cst.Tuple | cst.List):
        return [name for element in target.elements for name in _roots(element.value)]
    if isinstance(target, cst.Subscript):
        return _roots(target.value)
    return [dotted(target)]


def only(statement: cst.CSTNode) -> cst.CSTNode | None:
    """Return the small statement of a line that has exactly one, or else None."""
    if (
        isinstance(statement, cst.SimpleStatementLine | cst.SimpleStatementSuite)
        and len(statement.body) == 1
    ):
        return statement.body[0]
    return None


def assignment(statement: cst.CSTNode) -> tuple[str, Expression] | None:
    """Return the name and the value of a line that is just `name = value`, or else None."""
    small = only(statement)
    if (
        isinstance(small, cst.Assign)
        and len(small.targets) == 1
        and isinstance(small.targets[0].target, cst.Name)
    ):
        return small.targets[0].target.value, small.value
    if isinstance(small, cst.AnnAssign) and isinstance(small.target, cst.Name) and small.value:
        return small.target.value, small.value
    return None


class Flow:
    """The statements of one block, and the names that each of them writes."""

    def __init__(self, source: Source, node: cst.CSTNode) -> None:
        """Read the block that holds `node`. `self.index` is the index of the node's statement."""
        self.source = source
        chain = [node, *source.ancestors(node)]
        depth = next(
            i
            for i, outer in enumerate(chain)
            if i and isinstance(outer, cst.IndentedBlock | cst.Module)
        )
        self.block = chain[depth]
        assert isinstance(self.block, cst.IndentedBlock | cst.Module)
        self.statements: list[cst.CSTNode] = list(self.block.body)
        self.index = self.statements.index(chain[depth - 1])
        self._writes = [writes(statement) for statement in self.statements]

    def definition(self, name: str, before: int) -> int | None:
        """Return the index of the last statement before `before` that writes the name."""
        return next(
            (index for index in reversed(range(before)) if name in self._writes[index]), None
        )

    def value(self, node: cst.CSTNode, at: int) -> Use | None:
        """Return the value and the index of the plain assignment that a name last had, if any."""
        index = self.definition(node.value, at) if isinstance(node, cst.Name) else None
        found = None if index is None else assignment(self.statements[index])
        if found and index is not None and found[0] == dotted(node):
            return found[1], index
        return None

    def is_unchanged(
        self, node: cst.CSTNode, start: int, end: int, ignoring: Collection[int] = ()
    ) -> bool:
        """Return whether no statement from `start` up to `end` changes what the node reads."""
        names = {dotted(inner) for inner in walk(node)} - {""}
        return not any(
            self._writes[index] & names for index in range(start, end) if index not in ignoring
        )

    def can_merge(
        self, dropped: Collection[int], replaced: cst.CSTNode, kept: Iterable[Use]
    ) -> bool:
        """Return whether the `dropped` statements can be removed.

        This assumes that `replaced` is rewritten in terms of the `kept` expressions.
        """
        for node, at in kept:
            needs = {self.definition(name.value, at) for name in reads(self.source, node)}
            if needs & set(dropped) or not self.is_unchanged(node, at, self.index, dropped):
                return False
        gone = {
            inner
            for node in (replaced, *(self.statements[i] for i in dropped))
            for inner in walk(node)
        }
        return all(
            set(self._readers(name, index)) <= gone
            for index in dropped
            for name in self._writes[index]
        )

    def _readers(self, name: str, index: int) -> list[cst.Name]:
        """Return every read that may see the value which statement `index` gives to the name."""
        found = []
        for statement in self.statements[index + 1 :]:
            found += [read for read in reads(self.source, statement) if read.value == name]
            assigned = assignment(statement)
            is_rebound = assigned is not None and assigned[0] == name
            if is_rebound or isinstance(only(statement), cst.Return):
                return found
        source = self.source
        own = self.statements[index]
        outside = [read for read in reads(source, source.scope(self.block)) if read.value == name]
        found += [
            read for read in outside if source.span(read)[0] >= source.span(self.statements[-1])[1]
        ]
        # In a loop, the next iteration sees the value until the name is first assigned again.
        loops = [outer for outer in source.ancestors(own) if isinstance(outer, cst.For | cst.While)]
        first = next(statement for statement in self.statements if name in writes(statement))
        start = source.span(loops[-1])[0] if loops else math.inf
        end = source.span(first)[1]
        return found + [read for read in outside if start <= source.span(read)[0] < end]
