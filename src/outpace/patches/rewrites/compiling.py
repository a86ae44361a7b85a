"""Compiles what an update really calls, in ways that keep the names in checkpoints."""

import functools

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.diagnose.recording import ModelSite, split
from outpace.patches.flow import Flow, writes
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at, calls_to
from outpace.patches.source import Source, dotted

_MOST_PARTS = 6


def _site(scene: Scene) -> ModelSite | None:
    """Return the innermost line of the job's own that makes the optimizer, where the model is complete."""
    files = {split(place)[0] for place in scene.active}
    sites = [site for site in scene.sites.models if split(site.place)[0] in files]
    if scene.sites.compile_calls or not sites:
        return None
    names = [site for site in sites if site.place == sites[0].place]
    return min(names, key=lambda site: (not site.called, "model" not in site.name))


def _statement(source: Source, site: ModelSite) -> cst.CSTNode | None:
    """Return the statement at the site, if a line before it can name the model."""
    for statement in at(source, [site.place], cst.SimpleStatementLine)[:1]:
        # The call there may be what sets the attribute, in a class that this file only inherits from.
        inherited = site.name.startswith("self.") and not _names_it(source, statement, site.name)
        in_a_block = Flow(source, statement).block is source.parent(statement)
        if in_a_block and not inherited and site.name not in writes(statement):
            return statement
    return None


def _names_it(source: Source, statement: cst.CSTNode, name: str) -> bool:
    """Return whether the function uses the name by the end of the statement."""
    end = source.span(statement)[1]
    uses = [node for node in source.all(cst.Attribute) if dotted(node) == name]
    return any(source.scope(use) is source.scope(statement) and source.span(use)[0] < end for use in uses)


def _compile(source: Source, scene: Scene) -> Edits:
    if (site := _site(scene)) is None:
        return
    statement = _statement(source, site)
    if 0 < len(site.parts) <= _MOST_PARTS:
        if statement:
            yield source.before(statement, "\n".join(f"{site.name}{part}.compile()" for part in site.parts))
    elif not site.called:
        yield from _compile_methods(source, site)
    elif statement:
        yield from _compile_calls(source, scene, site, statement)


def _compile_methods(source: Source, site: ModelSite) -> Edits:
    """Decorate the methods through which the job calls a model whose `forward` it never uses."""
    for method in at(source, site.methods, cst.FunctionDef):
        trains = calls_to(method, "backward") or calls_to(method, "step")
        if not (method.decorators or trains or source.around(method, cst.FunctionDef)):
            spelling, imports = source.spell("torch.compile")
            yield from (*imports, source.before(method, f"@{spelling}"))


def _compile_calls(source: Source, scene: Scene, site: ModelSite, statement: cst.CSTNode) -> Edits:
    """Call a compiled wrapper of a model made only of torch's classes, on which `compile()` does nothing."""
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
    if site and site.blocks and (statement := _statement(source, site)):
        block = "block" if source.is_free("block") else "compiled_block"
        lists = [f"{site.name}.{path}" for path in sorted([site.blocks, *site.more_blocks])]
        blocks = f"[*{', *'.join(lists)}]" if site.more_blocks else lists[0]
        yield source.before(statement, f"for {block} in {blocks}:\n    {block}.compile()")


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
    _compile,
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
    _compile_blocks,
    functools.partial(_saving, 0.12),
    mechanism="regional_compile",
    group="compile",
    slow_start=True,
)
