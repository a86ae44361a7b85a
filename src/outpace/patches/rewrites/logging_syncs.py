"""Sums a running loss on the device, and reads it only where it is used."""

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.patches.flow import assignment, reads
from outpace.patches.rewrites.rewrite import Edits, Rewrite, calls_to, training_loops
from outpace.patches.source import Source, dotted, number, walk, within


def _sum_on_the_device(source: Source, scene: Scene) -> Edits:
    if scene.device == "cpu":
        return
    for loop in training_loops(source, scene)[:1]:
        for name in {dotted(total.target) for total in within(loop, cst.AugAssign)}:
            yield from _keep_as_a_tensor(source, loop, name)
        for call in calls_to(loop, "append"):
            yield from _list_tensors(source, call)


def _list_tensors(source: Source, append: cst.Call) -> Edits:
    """Make `losses.append(loss.item())` keep tensors, which become numbers where they are read."""
    listed, item = [*source.operation(append).arguments, None][:2]
    name = dotted(listed)
    is_a_loss = source.operation(item).name == "item" and "loss" in source.code(append).lower()
    scope = source.scope(append)
    if not (is_a_loss and name.isidentifier() and isinstance(item, cst.Call)):
        return
    uses = [read for read in reads(source, scope) if read.value == name and read is not listed]
    assignments = map(assignment, within(scope, cst.SimpleStatementLine))
    starts = [given[1] for given in assignments if given and given[0] == name]
    # A read in the loop would wait for the whole list in every step, and an alias would get a copy.
    end = source.span(source.around(append, cst.For) or append)[1]
    are_late = all(
        source.span(use)[0] > end and isinstance(source.parent(use), cst.Arg) for use in uses
    )
    if starts and all(source.code(start) == "[]" for start in starts) and are_late:
        assert isinstance(item.func, cst.Attribute)
        yield source.replace(item.func.attr, "detach")
        for use in uses:
            is_counted = dotted(getattr(source.parent(source.parent(use)), "func", None)) == "len"
            if not is_counted:
                yield source.replace(use, f"list(map(float, {name}))")


def _keep_as_a_tensor(source: Source, loop: cst.CSTNode, name: str) -> Edits:
    scope = source.scope(loop)
    sums = [
        s
        for s in within(loop, cst.AugAssign)
        if dotted(s.target) == name and isinstance(s.operator, cst.AddAssign)
    ]
    items = [
        call
        for total in sums
        for call in calls_to(total.value, "item")
        if _is_a_summed_loss(source, call)
    ]
    starts = [
        node.value
        for node in within(scope, cst.Assign)
        if name in map(dotted, walk(node.targets[0]))
    ]
    is_a_number = starts and all(number(start) is not None for start in starts)
    if items and is_a_number and name.isidentifier() and not within(scope, cst.Global):
        yield from (
            source.replace(c.func.attr, "detach().float")
            for c in items
            if isinstance(c.func, cst.Attribute)
        )
        for read in reads(source, scope):
            parent = source.parent(read)
            if read.value == name and not (
                isinstance(parent, cst.AugAssign) and parent.target is read
            ):
                yield source.replace(read, f"float({name})")


def _is_a_summed_loss(source: Source, call: cst.Call) -> bool:
    outer = next(
        node for node in source.ancestors(call) if not isinstance(node, cst.BinaryOperation)
    )
    return isinstance(outer, cst.AugAssign) and "loss" in source.code(call).lower()


FEWER_SYNCS = Rewrite(
    "fewer_syncs",
    "Sum the logged loss on the device",
    _sum_on_the_device,
    lambda scene, share: None,
    mechanism="fewer_syncs",
)
