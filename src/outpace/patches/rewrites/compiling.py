"""`Module.compile`, which works in place, so that the names in checkpoints stay."""

import functools

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.diagnose.recording import split
from outpace.patches.flow import Flow
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at
from outpace.patches.source import Source


def _compile(by_block: bool, source: Source, scene: Scene) -> Edits:
    """Where the optimizer is made, the model is complete and on its device."""
    files = {split(place)[0] for place in scene.active}
    sites = [site for site in scene.sites.models if split(site.place)[0] in files]
    if scene.sites.compile_calls or not sites:
        return
    site = min((site for site in sites if site.place == sites[0].place), key=lambda site: "model" not in site.name)
    for statement in at(source, [site.place], cst.SimpleStatementLine)[:1]:
        block = "block" if source.is_free("block") else "compiled_block"
        if Flow(source, statement).block is source.parent(statement) and (site.blocks or not by_block):
            each = f"for {block} in {site.name}.{site.blocks}:\n    {block}.compile()"
            yield source.before(statement, each if by_block else f"{site.name}.compile()")


def _compile_function(source: Source, scene: Scene) -> Edits:
    file, _, name = scene.entry.rpartition(":")
    for function in source.all(cst.FunctionDef) if file == source.name else ():
        if function.name.value == name and not function.decorators and isinstance(source.parent(function), cst.Module):
            spelling, imports = source.spell("torch.compile")
            yield from (*imports, source.before(function, f"@{spelling}"))


def _saving(part: float, scene: Scene, share: float) -> float:
    return part * sum(scene.phase_shares.get(phase, 0.0) for phase in ("forward", "backward"))


COMPILE = Rewrite(
    "compile",
    "Compile the model",
    functools.partial(_compile, False),
    functools.partial(_saving, 0.15),
    mechanism="compile",
    group="compile",
    slow_start=True,
)
COMPILE_FUNCTION = Rewrite(
    "compile_function",
    "Compile the function",
    _compile_function,
    lambda scene, share: None,
    mechanism="compile",
    group="compile",
    slow_start=True,
)
COMPILE_BLOCKS = Rewrite(
    "compile_blocks",
    "Compile each block",
    functools.partial(_compile, True),
    functools.partial(_saving, 0.12),
    mechanism="regional_compile",
    group="compile",
    slow_start=True,
)
