"""Fuses the optimizer's step into one kernel."""

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.patches.flow import only
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at
from outpace.patches.script import Script
from outpace.patches.source import Source, dotted

_FUSABLE = {f"torch.optim.{name}" for name in ("Adam", "AdamW", "SGD", "Adagrad")}


def _fuse(source: Source, scene: Scene) -> Edits:
    if scene.torch_version < (2, 4) and scene.device != "cuda":
        return
    sites = scene.sites.optimizers
    # One line may make several optimizers, as in a helper function.
    ruled_out = {site.location for site in sites if site.fused or site.foreach or not site.fusable}
    rules = {site.location: site.rule for site in sites if site.location not in ruled_out}
    for location, rule in rules.items():
        calls = at(source, [location], cst.Call)
        named = [call for call in calls if source.meaning(call.func) in _FUSABLE]
        if named and not any(_bars_a_keyword(a) for call in named for a in call.args):
            yield from (source.with_keyword(c, "fused", "True") for c in named if _is_undecided(c))
        elif all(map(_is_undecided, calls)):
            yield from _through_its_groups(source, location, rule)


def _is_undecided(call: cst.Call) -> bool:
    """Return whether the call leaves the choice of a kernel to torch."""
    given = {dotted(a.keyword): dotted(a.value) for a in call.args if a.keyword}
    conflicts = "foreach" in given or "differentiable" in given
    return given.get("fused", "None") in ("None", "False") and not conflicts


def _through_its_groups(source: Source, location: str, rule: str) -> Edits:
    """Set the option after a call whose class or options are known only at run time."""
    for line in at(source, [location], cst.SimpleStatementLine)[:1]:
        made = only(line)
        if not (isinstance(made, cst.Assign) and (name := dotted(made.targets[0].target))):
            continue
        group = Script(source).names().new("group")
        spelling, imports = source.spell(f"torch.optim.{rule}")
        added = source.after(
            line,
            f"if type({name}) is {spelling}:\n"
            f"    for {group} in {name}.param_groups:\n"
            f'        {group}["fused"] = True',
        )
        # It replaces the line's end, so that nothing inserted above the next line comes between.
        start = added.start - len(source.newline)
        yield from imports
        yield added.model_copy(update={"start": start, "text": source.newline + added.text})


def _bars_a_keyword(argument: cst.Arg) -> bool:
    """Return whether no keyword can safely be added after this argument.

    `**options` may already hold it, and no other argument may follow a bare generator.
    """
    return argument.star == "**" or (
        isinstance(argument.value, cst.GeneratorExp) and not argument.value.lpar
    )


FUSED_OPTIMIZER = Rewrite(
    "fused_optimizer",
    "Fuse the optimizer's step",
    _fuse,
    lambda scene, share: 0.6 * scene.phase_shares.get("optimizer", 0.0),
    mechanism="fused_optimizer",
)
