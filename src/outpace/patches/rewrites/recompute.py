"""Turns activation checkpointing off. The search finds out whether the memory allows it."""

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.patches.flow import only
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at, calls_to
from outpace.patches.source import Source, dotted

_OWN_KEYWORDS = {
    "use_reentrant",
    "preserve_rng_state",
    "context_fn",
    "determinism_check",
    "debug",
    "early_stop",
}


def _call_directly(source: Source, scene: Scene) -> Edits:
    if scene.recomputes is False:
        return
    for call in at(source, scene.active, cst.Call):
        meaning = source.meaning(call.func)
        rest = call.args[1:]
        if (
            meaning == "torch.utils.checkpoint.checkpoint_sequential"
            and len(rest) > 1
            and dotted(call.args[0].value)
        ):
            yield source.replace(
                call, f"{source.code(call.args[0].value)}({source.code(rest[1].value)})"
            )
        elif (
            meaning == "torch.utils.checkpoint.checkpoint"
            and call.args
            and not call.args[0].keyword
        ):
            kept = [argument for argument in rest if dotted(argument.keyword) not in _OWN_KEYWORDS]
            # `**options` may hold the checkpoint's own keywords.
            if not any(argument.star == "**" for argument in kept):
                listed = ", ".join(source.code(argument) for argument in kept)
                yield source.replace(call, f"{source.atom(call.args[0].value)}({listed})")
    for call in calls_to(source.module, "gradient_checkpointing_enable"):
        statement = source.parent(source.parent(call))
        # Under an `if`, checkpointing is a setting.
        if isinstance(only(statement), cst.Expr) and not source.around(call, cst.If):
            yield source.remove(statement)


NO_RECOMPUTE = Rewrite(
    "no_recompute",
    "Keep activations in place of recomputing them",
    _call_directly,
    lambda scene, share: None,
    mechanism="recompute",
    amounts=(1, 0),
)
