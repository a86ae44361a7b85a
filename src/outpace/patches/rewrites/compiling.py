"""Compiles what an update really calls, in ways that keep the names in checkpoints."""

import functools

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.diagnose.recording import ModelSite
from outpace.patches.flow import writes
from outpace.patches.rewrites import model_site
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at, calls_to
from outpace.patches.source import Source, dotted

_MOST_PARTS = 6
_LEAST_IDLE_SHARE = 0.25


def _site(scene: Scene) -> ModelSite | None:
    return None if scene.sites.compile_calls else model_site.of(scene)


def _compile(source: Source, scene: Scene) -> Edits:
    if (site := _site(scene)) is None:
        return
    statement = model_site.statement(source, site)
    if 0 < len(site.parts) <= _MOST_PARTS:
        if statement:
            yield source.before(
                statement, "\n".join(f"{site.name}{part}.compile()" for part in site.parts)
            )
    elif not site.called:
        yield from _compile_methods(source, site)
    elif statement:
        yield from _compile_calls(source, scene, site, statement)


def _with_cuda_graphs(source: Source, scene: Scene) -> Edits:
    site = _site(scene)
    # A graph's outputs are overwritten by its next run, so an update must call the model once.
    is_called_once = site and site.parts == [""] and scene.micro_batches == 1
    if site and is_called_once and scene.device == "cuda" and scene.idle_share > _LEAST_IDLE_SHARE:
        for _, statement in model_site.located(source, scene):
            yield source.before(statement, f'{site.name}.compile(mode="reduce-overhead")')


def _compile_methods(source: Source, site: ModelSite) -> Edits:
    """Decorate the methods through which the job calls a model whose `forward` it never uses."""
    for method in at(source, site.methods, cst.FunctionDef):
        trains = calls_to(method, "backward") or calls_to(method, "step")
        if not (method.decorators or trains or source.around(method, cst.FunctionDef)):
            spelling, imports = source.spell("torch.compile")
            yield from (*imports, source.before(method, f"@{spelling}"))


def _compile_calls(source: Source, scene: Scene, site: ModelSite, statement: cst.CSTNode) -> Edits:
    """Call the model through a compiled wrapper.

    This is for a model made only of torch's classes, on which `compile()` does nothing.
    """
    wrapper = f"compiled_{site.name}"
    scope = source.scope(statement)
    later = [
        node
        for node in source.all(cst.SimpleStatementLine)
        if source.scope(node) is scope and source.span(node) > source.span(statement)
    ]
    # In a branch, the wrapper would not exist whenever the job takes the other one.
    calls = [
        call
        for call in at(source, scene.active, cst.Call)
        if dotted(call.func) == site.name
        and source.around(call, cst.SimpleStatementLine) in later
        and source.parent(statement) in source.ancestors(call)
    ]
    rebound = any(site.name in writes(node) for node in later)
    if calls and not rebound and wrapper.isidentifier() and source.is_free(wrapper):
        spelling, imports = source.spell("torch.compile")
        yield from (*imports, source.before(statement, f"{wrapper} = {spelling}({site.name})"))
        yield from (source.replace(call.func, wrapper) for call in calls)


def _compile_blocks(source: Source, scene: Scene) -> Edits:
    site = _site(scene)
    if site and site.blocks and (statement := model_site.statement(source, site)):
        block = "block" if source.is_free("block") else "compiled_block"
        lists = [f"{site.name}.{path}" for path in sorted([site.blocks, *site.more_blocks])]
        blocks = f"[*{', *'.join(lists)}]" if site.more_blocks else lists[0]
        yield source.before(statement, f"for {block} in {blocks}:\n    {block}.compile()")


def _compile_function(source: Source, scene: Scene) -> Edits:
    file, _, name = scene.entry.rpartition(":")
    for function in source.all(cst.FunctionDef) if file == source.name else ():
        if (
            function.name.value == name
            and not function.decorators
            and isinstance(source.parent(function), cst.Module)
        ):
            spelling, imports = source.spell("torch.compile")
            yield from (*imports, source.before(function, f"@{spelling}"))


def _compile_hot_function(source: Source, scene: Scene) -> Edits:
    """Decorate the function outside the model, such as a loss, that has most to fuse."""
    found = at(source, [scene.hot_function], cst.FunctionDef) if scene.hot_function else []
    for function in found[-1:] if not scene.sites.compile_calls else ():
        if not (
            function.decorators or calls_to(function, "backward") or calls_to(function, "step")
        ):
            spelling, imports = source.spell("torch.compile")
            yield from (*imports, source.before(function, f"@{spelling}"))


def _saving(part: float, scene: Scene, share: float) -> float:
    return part * sum(scene.phase_shares.get(phase, 0.0) for phase in ("forward", "backward"))


COMPILE = Rewrite(
    "compile",
    "Compile the model",
    _compile,
    functools.partial(_saving, 0.15),
    mechanism="compile",
    group="compile",
    slow_start=True,
)
CUDA_GRAPHS = Rewrite(
    "cuda_graphs",
    "Compile the model, and replay it as a CUDA graph",
    _with_cuda_graphs,
    lambda scene, share: _saving(0.15, scene, share) + 0.5 * scene.idle_share,
    mechanism="cuda_graphs",
    group="compile",
    slow_start=True,
    is_a_guess=True,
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
COMPILE_HOT_FUNCTION = Rewrite(
    "compile_hot_function",
    "Compile a costly function outside the model",
    _compile_hot_function,
    lambda scene, share: 0.5 * scene.hot_function_share,
    slow_start=True,
)
COMPILE_BLOCKS = Rewrite(
    "compile_blocks",
    "Compile each block",
    _compile_blocks,
    functools.partial(_saving, 0.12),
    mechanism="regional_compile",
    group="compile",
    slow_start=True,
)
