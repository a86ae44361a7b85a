"""Adds autocast or TF32 to a float32 job that has no option for them."""

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.patches.flow import Flow
from outpace.patches.rewrites import model_site
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at, calls_to
from outpace.patches.source import Source, dotted, within


def _autocast(source: Source, scene: Scene) -> Edits:
    site = model_site.of(scene)
    has_instructions = scene.device == "cuda" or (
        scene.device == "cpu" and not scene.sites.emulates_bf16
    )
    if site is None or scene.dtype not in ("float32", "tf32") or not has_instructions:
        return
    name = site.name.removeprefix("self.")
    for line in at(source, scene.active, cst.SimpleStatementLine):
        flow = Flow(source, line)
        earlier = flow.statements[: flow.index] if calls_to(line, "backward") else []
        first = next((n for n, each in enumerate(earlier) if _calls(each, name)), len(earlier))
        passes = earlier[first:]
        while passes and calls_to(passes[-1], "zero_grad"):
            passes.pop()
        if passes and not any(calls_to(each, "backward") for each in passes):
            torch, imports = source.spell("torch")
            header = f'with {torch}.autocast("{scene.device}", {torch}.bfloat16):'
            yield from (*imports, source.wrap(passes[0], passes[-1], header))


def _calls(statement: cst.CSTNode, model: str) -> bool:
    return any(model in dotted(call.func).split(".")[-1:] for call in within(statement, cst.Call))


def _tf32(source: Source, scene: Scene) -> Edits:
    for _, statement in model_site.located(source, scene):
        if (scene.device, scene.dtype) == ("cuda", "float32"):
            setter, imports = source.spell("torch.set_float32_matmul_precision")
            yield from (*imports, source.before(statement, f'{setter}("high")'))


AUTOCAST = Rewrite(
    "autocast",
    "Compute the forward pass in bfloat16",
    _autocast,
    lambda scene, share: 0.6 * scene.product_share,
    mechanism="half_precision",
    level="precision",
)
TF32 = Rewrite(
    "tf32",
    "Multiply float32 matrices in TF32",
    _tf32,
    lambda scene, share: 0.5 * (scene.product_share - scene.convolution_share),
    mechanism="tf32",
    level="precision",
)
