"""A running loss is summed on the device, and read only where it is used."""

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.patches.flow import reads
from outpace.patches.rewrites.rewrite import Edits, Rewrite, calls_to, training_loops
from outpace.patches.source import Source, dotted, within


def _sum_on_the_device(source: Source, scene: Scene) -> Edits:
    if scene.device == "cpu":
        return
    for loop in training_loops(source, scene)[:1]:
        for total in within(loop, cst.AugAssign):
            items = [call for call in calls_to(total.value, "item") if "loss" in source.code(call).lower()]
            if not (isinstance(total.operator, cst.AddAssign) and isinstance(total.target, cst.Name) and items):
                continue
            for call in items:
                assert isinstance(call.func, cst.Attribute)
                yield source.replace(call.func.attr, "detach().float")
            for name in reads(source, source.scope(total)):
                parent = source.parent(name)
                bound = isinstance(parent, cst.AugAssign | cst.AnnAssign) and parent.target is name
                unpacked = isinstance(parent, cst.Element) and source.around(name, cst.AssignTarget)
                if name.value == dotted(total.target) and not bound and not unpacked:
                    yield source.replace(name, f"float({name.value})")


FEWER_SYNCS = Rewrite(
    "fewer_syncs",
    "Sum the logged loss on the device",
    _sum_on_the_device,
    lambda scene, share: None,
    mechanism="fewer_syncs",
)
