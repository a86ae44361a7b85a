"""Draws dropout's masks more cheaply on a CPU, from the same distribution."""

from outpace.diagnose.profile import Scene
from outpace.patches.rewrites import model_site
from outpace.patches.rewrites.rewrite import Edits, Rewrite, helper
from outpace.patches.source import Source

_HELPER = '''
def cheap_dropout(input, p: float = 0.5, training: bool = True, inplace: bool = False):
    """Dropout with a mask from `rand_like`, which a CPU draws faster than `bernoulli_`."""
    if not training or p == 0:
        return input
    mask = ({torch}.rand_like(input, dtype={torch}.float32) >= p).to(input.dtype)
    if p < 1:
        mask.div_(1 - p)
    return input.mul_(mask) if inplace else input * mask


{torch}.nn.functional.dropout = cheap_dropout
'''


def _cheaper(source: Source, scene: Scene) -> Edits:
    for _, statement in model_site.located(source, scene):
        if scene.device == "cpu" and source.is_free("cheap_dropout"):
            torch, imports = source.spell("torch")
            yield from (*imports, helper(source, statement, _HELPER.format(torch=torch)))


CHEAP_DROPOUT = Rewrite(
    "cheap_dropout",
    "Draw dropout's masks more cheaply",
    _cheaper,
    lambda scene, share: 0.5 * scene.dropout_share,
)
