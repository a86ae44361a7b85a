"""Analyses an attention mask: whether it is causal or sparse, and which scores it allows."""

import re

import libcst as cst

from outpace.patches.flow import Flow, assignment
from outpace.patches.source import Expression, Source, dotted, number, within

_SAME_VALUES = {
    "bool",
    "to",
    "view",
    "unsqueeze",
    "contiguous",
    "type_as",
    "float",
    "int",
    "long",
    "cuda",
}
_SPARSE = re.compile(r"window|sliding|band|local|doc|segment|seq(uence)?_?ids?", re.IGNORECASE)


def allowed(source: Source, blocked: Expression) -> str:
    """Return code for the opposite of the mask that `masked_fill` was given."""
    if isinstance(blocked, cst.UnaryOperation) and isinstance(blocked.operator, cst.BitInvert):
        return source.code(blocked.expression)
    if (tested := _is_zero(blocked)) is not None:
        return f"{source.atom(tested)} != 0"
    return f"~{source.atom(blocked)}"


def _is_zero(node: cst.CSTNode) -> Expression | None:
    """Return the `x` of `x == 0` or `x == False`, or None for any other node."""
    if isinstance(node, cst.Comparison) and len(node.comparisons) == 1:
        test = node.comparisons[0]
        if isinstance(test.operator, cst.Equal) and (
            number(test.comparator) == 0 or dotted(test.comparator) == "False"
        ):
            return node.left
    return None


def blocks_the_future(flow: Flow, node: Expression, index: int, dropped: set[int]) -> bool | None:
    """Return True if the mask is the triangle above the diagonal, and False if it is the rest.

    Return None for any other mask. `dropped` collects the statements that built it.
    """
    source = flow.source
    operation = source.operation(node)
    inverted = isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.BitInvert)
    opposite = (
        node.expression if isinstance(node, cst.UnaryOperation) and inverted else _is_zero(node)
    )
    if opposite := opposite or (operation.get(0) if operation.name == "logical_not" else None):
        inner = blocks_the_future(flow, opposite, index, dropped)
        return None if inner is None else not inner
    if given := flow.value(node, index):
        dropped.add(given[1])
        return blocks_the_future(flow, *given, dropped)
    if len(values := source.attribute_values(node)) == 1:
        where = Flow(source, values[0])
        return blocks_the_future(where, values[0], where.index, set())
    if isinstance(node, cst.Subscript):
        if not _is_a_corner(source, node):
            return None
        return blocks_the_future(flow, node.value, index, dropped)
    if operation.name in _SAME_VALUES:
        return blocks_the_future(flow, operation.arguments[0], index, dropped)
    if operation.name in ("tril", "triu") and _is_a_square_of_ones(source, operation.arguments[0]):
        diagonal = operation.get(1, "diagonal")
        offset = 0 if diagonal is None else number(diagonal)
        return {("tril", 0.0): False, ("triu", 1.0): True}.get(
            (operation.name, -1 if offset is None else offset)
        )
    return None


def _is_a_corner(source: Source, node: cst.Subscript) -> bool:
    """Return whether the slice keeps the diagonal where it is, as `[:, :, :n, :n]` does."""
    parts = [source.code(element.slice).replace(" ", "") for element in node.slice]
    bounded = [part for part in parts if part not in (":", "...", "None")]
    return not bounded or (
        len(set(parts[-2:])) == 1 and len(bounded) == 2 and bool(re.fullmatch(":[^:]+", parts[-1]))
    )


def _is_a_square_of_ones(source: Source, node: Expression) -> bool:
    operation = source.operation(node)
    sizes = operation.arguments
    if len(sizes) == 1 and isinstance(sizes[0], cst.Tuple | cst.List):
        sizes = [element.value for element in sizes[0].elements]
    return (
        operation.name == "ones"
        and len(sizes) > 1
        and source.code(sizes[-1]) == source.code(sizes[-2])
    )


def is_sparse(source: Source, mask: Expression) -> bool:
    """Return whether the mask is boolean and its code's names suggest a window or documents."""
    scope = source.scope(mask)
    local = [
        found for line in within(scope, cst.SimpleStatementLine) if (found := assignment(line))
    ]
    parts = [mask]
    seen = set[cst.CSTNode]()
    while parts:
        seen.add(part := parts.pop())
        for inner in within(part, Expression):  # type: ignore[type-abstract]
            given = [value for name, value in local if name == dotted(inner)]
            given += source.attribute_values(inner)
            parts += [value for value in given if value not in seen]
    text = " ".join(source.code(part) for part in seen)
    return bool(_SPARSE.search(text) and re.search(r"==|[<>&~]|bool", text)) and "inf" not in text
