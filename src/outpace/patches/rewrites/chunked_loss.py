"""The output layer and the cross-entropy, a part of the rows at a time, so that the whole logits never exist."""

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.patches.flow import Flow, Use
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at, helper
from outpace.patches.source import Source, number

_LEAST_OF_THE_PEAK = 0.05
_HELPER = '''
def chunked_cross_entropy(head, hidden, targets, ignore_index=-100, chunks=8):
    """The mean cross-entropy of `head(hidden)`. Each chunk's logits are computed again in the backward pass."""

    def summed(rows, labels):
        return {cross_entropy}(head(rows), labels, ignore_index=ignore_index, reduction="sum")

    parts = zip(hidden.flatten(0, -2).chunk(chunks), targets.chunk(chunks))
    total = sum({checkpoint}(summed, *part, use_reentrant=False) for part in parts)
    return total / (targets != ignore_index).sum()
'''


def _chunk(source: Source, scene: Scene) -> Edits:
    large = [place for place, size in scene.largest_bytes.items() if size > _LEAST_OF_THE_PEAK * scene.peak_bytes]
    imported = source.spell("torch.utils.checkpoint.checkpoint")[0] == "checkpoint"
    if not source.is_free("chunked_cross_entropy"):
        return
    name = "checkpoint" if imported or source.is_free("checkpoint") else "recomputed"
    line = "from torch.utils.checkpoint import checkpoint" + f" as {name}" * (name != "checkpoint")
    for call in at(source, large, cst.Call):
        loss = source.operation(call)
        if loss.name != "cross_entropy" or len(loss.arguments) != 2 or not loss.keywords.keys() <= {"ignore_index"}:
            continue
        flow, dropped = Flow(source, call), set[int]()
        head, index = _under_reshapes(flow, (loss.arguments[0], flow.index), dropped)
        layers = source.attribute_values(head.func) if isinstance(head, cst.Call) and len(head.args) == 1 else []
        if not isinstance(head, cst.Call) or [source.operation(layer).name for layer in layers] != ["Linear"]:
            continue
        rest = [loss.arguments[1], *loss.keywords.values()]
        if flow.can_merge(dropped, call, [(head.args[0].value, index), *((node, flow.index) for node in rest)]):
            arguments = ", ".join(map(source.code, [head.func, head.args[0].value, *rest]))
            yield from [] if imported else [source.new_import(line)]
            yield helper(source, call, _HELPER.format(cross_entropy=source.code(call.func), checkpoint=name))
            yield from (source.remove(flow.statements[index]) for index in dropped)
            yield source.replace(call, f"chunked_cross_entropy({arguments})")
            return


def _under_reshapes(flow: Flow, use: Use, dropped: set[int]) -> Use:
    """Through those that only merge the leading dimensions."""
    operation = flow.source.operation(use[0])
    sizes = [number(argument) for argument in operation.arguments[1:]]
    if given := flow.value(*use):
        dropped.add(given[1])
        return _under_reshapes(flow, given, dropped)
    merges = operation.name in ("view", "reshape") and len(sizes) == 2
    if merges or (operation.name == "flatten" and sizes in ([0, 1], [0, -2])) or operation.name == "contiguous":
        return _under_reshapes(flow, (operation.arguments[0], use[1]), dropped)
    return use


CHUNKED_LOSS = Rewrite(
    "chunked_loss",
    "Compute the loss in chunks",
    _chunk,
    lambda scene, share: None,
    mechanism="chunked_loss",
)
