"""The optimizer's step in one kernel."""

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at
from outpace.patches.source import Source, dotted

_FUSABLE = {"torch.optim.Adam", "torch.optim.AdamW", "torch.optim.SGD"}


def _fuse(source: Source, scene: Scene) -> Edits:
    if scene.torch_version < (2, 4) and scene.device != "cuda":
        return
    # One line may make several optimizers, as in a helper function.
    ruled_out = {site.place for site in scene.sites.optimizers if site.fused or not site.fusable}
    for call in at(source, {site.place for site in scene.sites.optimizers} - ruled_out, cst.Call):
        given = {dotted(argument.keyword): dotted(argument.value) for argument in call.args if argument.keyword}
        undecided = given.get("fused", "None") in ("None", "False") and not {"foreach", "differentiable"} & set(given)
        if source.meaning(call.func) in _FUSABLE and undecided and not any(map(_is_open, call.args)):
            yield source.with_keyword(call, "fused", "True")


def _is_open(argument: cst.Arg) -> bool:
    """It may hold the keyword, or is a bare generator that no other argument may follow."""
    return argument.star == "**" or (isinstance(argument.value, cst.GeneratorExp) and not argument.value.lpar)


FUSED_OPTIMIZER = Rewrite(
    "fused_optimizer",
    "Fuse the optimizer's step",
    _fuse,
    lambda scene, share: 0.6 * scene.phase_shares.get("optimizer", 0.0),
    mechanism="fused_optimizer",
)
