"""Turns on what torch or transformers offers, where the job's command has no option for it."""

import functools

from outpace.diagnose.profile import Scene
from outpace.patches.rewrites import model_site
from outpace.patches.rewrites.rewrite import Edits, Rewrite
from outpace.patches.source import Source

_LEAST_SHARE = 0.2


def _channels_last(source: Source, scene: Scene) -> Edits:
    for site, statement in model_site.located(source, scene):
        if site.has_plain_convolutions and scene.convolution_share > _LEAST_SHARE:
            order, imports = source.spell("torch.channels_last")
            yield from (
                *imports,
                source.before(statement, f"{site.name}.to(memory_format={order})"),
            )


def _implementation(part: str, wanted: str, source: Source, scene: Scene) -> Edits:
    for site, statement in model_site.located(source, scene):
        if part in site.eager_parts:
            yield source.before(statement, f'{site.name}.set_{part}_implementation("{wanted}")')


def _liger(source: Source, scene: Scene) -> Edits:
    """Patch the model as transformers' Trainer does under `use_liger_kernel`."""
    for site, statement in model_site.located(source, scene):
        if site.is_transformers and scene.device == "cuda" and scene.sites.has_liger:
            name = "_apply_liger_kernel_to_instance"
            lines = f"from liger_kernel.transformers import {name}\n{name}(model={site.name})"
            yield source.before(statement, lines)


CHANNELS_LAST = Rewrite(
    "channels_last",
    "Store the convolutions' images with their channels last",
    _channels_last,
    lambda scene, share: 0.15 * scene.convolution_share,
    mechanism="channels_last",
    is_a_guess=True,
)
LIBRARY_ATTENTION = Rewrite(
    "library_attention",
    "Use the model's SDPA attention",
    functools.partial(_implementation, "attn", "sdpa"),
    lambda scene, share: None,
    mechanism="fused_attention",
)
LIBRARY_EXPERTS = Rewrite(
    "library_experts",
    "Use the model's grouped experts",
    functools.partial(_implementation, "experts", "grouped_mm"),
    lambda scene, share: None,
    mechanism="grouped_experts",
)
LIGER = Rewrite(
    "liger",
    "Use Liger's kernels",
    _liger,
    lambda scene, share: None,
    mechanism="liger",
    # Its fused loss gives no logits in training.
    applies=lambda sources, scene: not any("logits" in source.text for source in sources),
    is_a_guess=True,
)
