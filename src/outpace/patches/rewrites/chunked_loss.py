"""Computes the output layer and the cross-entropy in chunks, never holding all the logits."""

import re
from typing import NamedTuple

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.job.patch import Edit
from outpace.patches.flow import Flow, Use
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at, helper
from outpace.patches.source import Source, number

_LEAST_SHARE_OF_PEAK = 0.05
_OF_POSITIONS = re.compile(r"\[(:, ?-?\d*:-?\d*|(:|\.\.\.), ?-?\d*:-?\d*, ?:)\]$")
_HELPER = '''
def chunked_cross_entropy(head, hidden, targets, ignore_index=-100, chunks=8):
    """The mean cross-entropy of `head(hidden)`.

    Each chunk's logits are computed again in the backward pass.
    """

    def summed(rows, labels):
        return {cross_entropy}(head(rows), labels, ignore_index=ignore_index, reduction="sum")

    parts = zip(hidden.flatten(0, -2).chunk(chunks), targets.chunk(chunks))
    total = sum({checkpoint}(summed, *part, use_reentrant=False) for part in parts)
    return total / (targets != ignore_index).sum()
'''


def large(scene: Scene) -> list[str]:
    """Return the locations that make a tensor which is a notable part of the peak memory."""
    least = _LEAST_SHARE_OF_PEAK * scene.peak_bytes
    return [location for location, size in scene.largest_bytes.items() if size > least]


def definition(source: Source, call: cst.Call) -> Edits:
    """Yield the edits that define `chunked_cross_entropy`, in place of this call."""
    imported = source.spell("torch.utils.checkpoint.checkpoint")[0] == "checkpoint"
    name = "checkpoint" if imported or source.is_free("checkpoint") else "recomputed"
    if not imported:
        alias = "" if name == "checkpoint" else f" as {name}"
        yield source.new_import(f"from torch.utils.checkpoint import checkpoint{alias}")
    text = _HELPER.format(cross_entropy=source.code(call.func), checkpoint=name)
    yield helper(source, call, text)


def _chunk(source: Source, scene: Scene) -> Edits:
    for call in at(source, large(scene), cst.Call):
        if source.is_free("chunked_cross_entropy") and (found := head_and_loss(source, call)):
            arguments, removals = found
            yield from definition(source, call)
            yield from (*removals, source.replace(call, f"chunked_cross_entropy({arguments})"))
            return


def is_a_plain_loss(source: Source, call: cst.Call) -> bool:
    loss = source.operation(call)
    has_no_options = len(loss.arguments) == 2 and loss.keywords.keys() <= {"ignore_index"}
    return loss.name == "cross_entropy" and has_no_options


def head_and_loss(source: Source, call: cst.Call) -> tuple[str, list[Edit]] | None:
    """Read the call as the cross-entropy of a linear layer's output, which nothing else reads.

    Return the code of the layer, its input, the targets and any ignored index, and the edits that
    remove the statements between.
    """
    if not is_a_plain_loss(source, call):
        return None
    loss = source.operation(call)
    flow = Flow(source, call)
    (head, index), dropped, slices = origin_of(flow, loss.arguments[0])
    if not isinstance(head, cst.Call) or len(head.args) != 1:
        return None
    layers = source.attribute_values(head.func)
    rest = [loss.arguments[1], *loss.keywords.values()]
    kept = [(head.args[0].value, index), *((node, flow.index) for node in rest)]
    is_linear = [source.operation(layer).name for layer in layers] == ["Linear"]
    if not (is_linear and flow.can_merge(dropped, call, kept)):
        return None
    hidden = head.args[0].value
    rows = source.atom(hidden) + slices if slices else source.code(hidden)
    arguments = ", ".join([source.code(head.func), rows, *map(source.code, rest)])
    return arguments, [source.remove(flow.statements[index]) for index in dropped]


class Origin(NamedTuple):
    use: Use
    """The expression that makes the logits."""
    dropped: set[int]
    """The statements on the way from there to the loss."""
    slices: str
    """The code of the slices that are taken of the positions, such as `[:, :-1]`."""


def origin_of(flow: Flow, logits: cst.BaseExpression) -> Origin:
    """Follow logits back through names, slices of positions, and merges of leading dimensions."""
    use = logits, flow.index
    dropped = set[int]()
    slices = ""
    while True:
        node = use[0]
        operation = flow.source.operation(node)
        sizes = [number(argument) for argument in operation.arguments[1:]]
        reshapes = operation.name in ("view", "reshape") and len(sizes) == 2
        merges = reshapes or (operation.name == "flatten" and sizes in ([0, 1], [0, -2]))
        if given := flow.value(*use):
            dropped.add(given[1])
            use = given
        elif (merges and not slices) or operation.name == "contiguous":
            use = operation.arguments[0], use[1]
        elif isinstance(node, cst.Subscript) and (
            found := _OF_POSITIONS.search(flow.source.code(node))
        ):
            slices = found[0] + slices
            use = node.value, use[1]
        else:
            return Origin(use, dropped, slices)


CHUNKED_LOSS = Rewrite(
    "chunked_loss",
    "Compute the loss in chunks",
    _chunk,
    lambda scene, share: None,
    mechanism="chunked_loss",
)
