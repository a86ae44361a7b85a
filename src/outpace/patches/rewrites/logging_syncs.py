"""A running loss is summed on the device, and read only where it is used."""

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.patches.flow import reads
from outpace.patches.rewrites.rewrite import Edits, Rewrite, calls_to, training_loops
from outpace.patches.source import Source, dotted, number, walk, within


def _sum_on_the_device(source: Source, scene: Scene) -> Edits:
    if scene.device == "cpu":
        return
    for loop in training_loops(source, scene)[:1]:
        for name in {dotted(total.target) for total in within(loop, cst.AugAssign)}:
            yield from _keep_as_a_tensor(source, loop, name)


def _keep_as_a_tensor(source: Source, loop: cst.CSTNode, name: str) -> Edits:
    scope = source.scope(loop)
    sums = [
        s for s in within(loop, cst.AugAssign) if dotted(s.target) == name and isinstance(s.operator, cst.AddAssign)
    ]
    items = [call for total in sums for call in calls_to(total.value, "item") if _is_a_summed_loss(source, call)]
    starts = [node.value for node in within(scope, cst.Assign) if name in map(dotted, walk(node.targets[0]))]
    is_a_number = starts and all(number(start) is not None for start in starts)
    if items and is_a_number and name.isidentifier() and not within(scope, cst.Global):
        yield from (source.replace(c.func.attr, "detach().float") for c in items if isinstance(c.func, cst.Attribute))
        for read in reads(source, scope):
            parent = source.parent(read)
            if read.value == name and not (isinstance(parent, cst.AugAssign) and parent.target is read):
                yield source.replace(read, f"float({name})")


def _is_a_summed_loss(source: Source, call: cst.Call) -> bool:
    outer = next(node for node in source.ancestors(call) if not isinstance(node, cst.BinaryOperation))
    return isinstance(outer, cst.AugAssign) and "loss" in source.code(call).lower()


FEWER_SYNCS = Rewrite(
    "fewer_syncs",
    "Sum the logged loss on the device",
    _sum_on_the_device,
    lambda scene, share: None,
    mechanism="fewer_syncs",
)
