"""Computes a one-dimensional convolution of width 1 as the matrix product that it is."""

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.job.patch import Edit
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at, helper
from outpace.patches.source import Source, number

_HELPER = '''
def as_linear(convolution, x):
    """Apply a `Conv1d` of width 1 as a linear layer, which needs no copy of a transposed input."""
    if convolution._forward_pre_hooks or convolution._forward_hooks:  # such as for pruning
        return convolution(x)
    weight = convolution.weight.squeeze(-1)
    return {linear}(x.transpose(-1, -2), weight, convolution.bias).transpose(-1, -2)
'''
_PLAIN_OPTIONS = {"in_channels", "out_channels", "kernel_size", "bias"}


def _is_pointwise(source: Source, made: cst.BaseExpression) -> bool:
    layer = source.operation(made)
    is_plain = len(layer.arguments) <= 3 and layer.keywords.keys() <= _PLAIN_OPTIONS
    return layer.name == "Conv1d" and is_plain and number(layer.get(2, "kernel_size")) == 1


def _as_linear(source: Source, scene: Scene) -> Edits:
    calls = [
        call
        for call in at(source, scene.active, cst.Call)
        if len(call.args) == 1
        and not (call.args[0].keyword or call.args[0].star)
        and (layers := source.attribute_values(call.func))
        and all(_is_pointwise(source, layer) for layer in layers)
    ]
    if not (calls and source.is_free("as_linear")):
        return
    linear, imports = source.spell("torch.nn.functional.linear")
    yield from (*imports, helper(source, calls[0], _HELPER.format(linear=linear)))
    for call in calls:
        start = source.span(call.func)[0]
        end = source.text.index("(", start) + 1
        text = f"as_linear({source.code(call.func)}, "
        yield Edit(file=source.name, start=start, end=end, text=text)


POINTWISE_AS_LINEAR = Rewrite(
    "pointwise_as_linear",
    "Compute convolutions of width 1 as linear layers",
    _as_linear,
    lambda scene, share: 0.3 * min(share, scene.convolution_share),
)
