"""Finds what in a file depends on how far training has come. The checks see only the first updates."""

import re
from collections.abc import Iterator

import libcst as cst

from outpace.patches.flow import reads, writes
from outpace.patches.source import Source, dotted, number, walk, within

_COUNTER = re.compile(
    r"_*((global|train|cur|current|total|n|num|last)_)?(step|iter|iteration|it|epoch|update|call)s?"
    r"(_(num|count|idx|index|no|done|seen|taken))?|batch_idx"
)
_ACCUMULATION = re.compile(r"accum|micro|\bgas\b", re.IGNORECASE)
_LOGGING = re.compile(r"(^|[._])(print|log(ger|ging)?|wandb|writer|tqdm|pbar|progress|set_postfix)(\d|[._]|$)")
_READING = re.compile(r"(^|\.)(item|detach|float|int|round|str|len|sum|mean|format|join|cpu|tolist|get_last_lr)$")
_FORMULAS = (cst.BinaryOperation, cst.Comparison, cst.ComparisonTarget, cst.UnaryOperation)
_TESTED = (cst.If, cst.IfExp, cst.While, cst.BooleanOperation)


def dependence(source: Source) -> Iterator[str]:
    """The headers of the training loops, the ways out of them, and each formula or test that reads a counter."""
    loops: list[cst.For | cst.While] = [*source.all(cst.For), *source.all(cst.While)]
    loops = [loop for loop in loops if any(_is_a_step(call) for call in within(loop, cst.Call))]
    for loop in loops:
        header = loop.iter if isinstance(loop, cst.For) else loop.test
        if isinstance(loop, cst.While) or re.search(r"range|islice|zip|\[", source.code(header)):
            yield _compact(source, header)
        for way_out in [*within(loop, cst.Break), *within(loop, cst.Continue), *within(loop, cst.Return)]:
            guard = source.around(way_out, cst.If)
            yield f"{source.code(way_out)} if {_compact(source, guard.test) if guard else True}"
    counted = _counted(source)
    for node in source.nodes:
        name = dotted(node) if isinstance(node, cst.Name | cst.Attribute) else ""
        indexes = any(name in _index_of(loop) for loop in loops if name and loop in source.ancestors(node))
        if name and (indexes or name in counted or _COUNTER.fullmatch(name.rpartition(".")[2])):
            yield from _use(source, node)


def _is_a_step(call: cst.Call) -> bool:
    return isinstance(call.func, cst.Attribute) and call.func.attr.value == "step"


def _index_of(loop: cst.CSTNode) -> set[str]:
    if isinstance(loop, cst.For) and isinstance(loop.iter, cst.Call):
        first = loop.target.elements[0].value if isinstance(loop.target, cst.Tuple) else loop.target
        return {dotted(first)} if re.search(r"(range|enumerate|count)$", dotted(loop.iter.func)) else set()
    return set()


def _counted(source: Source) -> set[str]:
    """Whatever goes up by one, under any name."""
    names = {dotted(node.target) for node in source.all(cst.AugAssign) if number(node.value) == 1}
    for node in source.all(cst.Assign):
        value = node.value
        if isinstance(value, cst.BinaryOperation) and number(value.right) == 1:
            target = dotted(node.targets[0].target)
            names |= {target} if target.rpartition(".")[2] in source.code(value.left) else set()
    return names - {""}


def _use(source: Source, counter: cst.CSTNode) -> Iterator[str]:
    formula = counter
    while isinstance(source.parent(formula), _FORMULAS):
        formula = source.parent(formula)
    parent = source.parent(formula)
    tested = isinstance(parent, _TESTED) and getattr(parent, "test", formula) is formula
    copied = isinstance(parent, cst.Assign) and parent.value is formula
    if (formula is not counter or tested or copied) and not _is_harmless(source, formula):
        yield _compact(source, formula)


def _is_harmless(source: Source, formula: cst.CSTNode) -> bool:
    """It only decides what is logged, or where an update's micro-batches end."""
    code = source.code(formula)
    if _ACCUMULATION.search(code) and not re.search(r"[<>]|\d\d", code):
        return True
    for outer in source.ancestors(formula):
        if isinstance(outer, cst.Call) and _LOGGING.search(dotted(outer.func)):
            return True
        if isinstance(outer, cst.If):
            return formula in walk(outer.test) and outer.orelse is None and _only_logs(source, outer)
    return False


def _only_logs(source: Source, guard: cst.If) -> bool:
    names = [dotted(c.func) or source.code(c.func) for c in within(guard.body, cst.Call)]
    inside, written = set(walk(guard)), writes(guard.body)
    escapes = any(name.value in written and name not in inside for name in reads(source, source.scope(guard)))
    jumps = any(isinstance(node, cst.Break | cst.Continue | cst.Return | cst.Raise) for node in inside)
    local = all(name.isidentifier() for name in written)
    return local and not (escapes or jumps) and all(_LOGGING.search(name) or _READING.search(name) for name in names)


def _compact(source: Source, node: cst.CSTNode) -> str:
    return " ".join(source.code(node).split())
