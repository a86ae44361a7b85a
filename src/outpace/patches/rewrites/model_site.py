"""Finds the line before which the job's model is complete, and what it is called there."""

import ast

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.diagnose.recording import ModelSite, split
from outpace.patches.flow import Flow, writes
from outpace.patches.rewrites.rewrite import at
from outpace.patches.source import Source, dotted


def of(scene: Scene) -> ModelSite | None:
    """Return the innermost line of the job's own that makes the optimizer."""
    files = {split(location)[0] for location in scene.active}
    sites = [site for site in scene.sites.models if split(site.location)[0] in files]
    names = [site for site in sites if site.location == sites[0].location]
    return min(names, key=lambda site: (not site.called, "model" not in site.name), default=None)


def located(source: Source, scene: Scene) -> list[tuple[ModelSite, cst.CSTNode]]:
    """Return the site and its statement as the only item, or nothing if this file has neither."""
    site = of(scene)
    found = site and statement(source, site)
    return [(site, found)] if site and found else []


def is_called(call: ast.Call, site: ModelSite) -> bool:
    """Return whether this calls the model, by its name at the site or as `model`."""
    called = ast.unparse(call.func).removeprefix("self.")
    return called in (site.name.removeprefix("self."), "model")


def statement(source: Source, site: ModelSite) -> cst.CSTNode | None:
    """Return the statement at the site, if a line before it can name the model."""
    for line in at(source, [site.location], cst.SimpleStatementLine)[:1]:
        # The call there may be what sets the attribute, in a base class from another file.
        inherited = site.name.startswith("self.") and not _names_it(source, line, site.name)
        in_a_block = Flow(source, line).block is source.parent(line)
        if in_a_block and not inherited and site.name not in writes(line):
            return line
    return None


def _names_it(source: Source, statement: cst.CSTNode, name: str) -> bool:
    """Return whether the function uses the name by the end of the statement."""
    end = source.span(statement)[1]
    uses = [node for node in source.all(cst.Attribute) if dotted(node) == name]
    return any(
        source.scope(use) is source.scope(statement) and source.span(use)[0] < end for use in uses
    )
