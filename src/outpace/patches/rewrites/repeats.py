"""Makes a call only once where the profile saw it giving the same result again."""

import re
from collections import defaultdict

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.patches.flow import Flow, assignment, only
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at
from outpace.patches.source import Source, dotted, walk

_MAY_NOT_RUN = (cst.IfExp, cst.BooleanOperation, cst.Lambda, cst.BaseComp)


def _compute_once(source: Source, scene: Scene) -> Edits:
    alike: dict[tuple[cst.CSTNode, str], list[cst.Call]] = defaultdict(list)
    for statement in at(source, scene.active, cst.SimpleStatementLine):
        for call in walk(statement) if only(statement) else ():
            plain = (
                isinstance(call, cst.Call)
                and call.args
                and all(dotted(argument.value) for argument in call.args)
            )
            if plain and not any(
                isinstance(outer, _MAY_NOT_RUN) for outer in source.ancestors(call)
            ):
                assert isinstance(call, cst.Call)
                alike[source.parent(statement), source.code(call)].append(call)
    repeated = set(at(source, scene.repeated, cst.Call))
    for (_, code), (first, *others) in alike.items():
        if not others or _may_differ(source, [first, *others]):
            continue
        flow = Flow(source, first)
        function = dotted(first.func).rpartition(".")[2]
        later = [
            c
            for c in others
            if c in repeated and flow.is_unchanged(first, flow.index, Flow(source, c).index)
        ]
        if (
            not later
            or not function
            or function.endswith("_")
            or re.search("drop|rand|noise|next", function)
        ):
            continue
        end = Flow(source, later[-1]).index
        given = assignment(flow.statements[flow.index])
        name = f"{function}_{dotted(first.args[0].value).rpartition('.')[2]}".lstrip("_").lower()
        if given and given[1] is first and flow.definition(given[0], end) == flow.index:
            yield from (source.replace(call, given[0]) for call in later)
        elif source.is_free(name):
            yield source.before(flow.statements[flow.index], f"{name} = {code}")
            yield from (source.replace(call, name) for call in (first, *later))


def _may_differ(source: Source, calls: list[cst.Call]) -> bool:
    """Return whether the calls' results could differ in some other run.

    They could if one result is changed in place, or the mode is switched between the calls.
    """
    parents = [source.parent(call) for call in calls]
    names = "|".join(
        dotted(parent.targets[0].target) or "-"
        for parent in parents
        if isinstance(parent, cst.Assign)
    )
    in_place = rf"\b({names or '-'})(\.\w+_\(| *[-+*/]=|\[.*\] *[-+*/]?=[^=])"
    between = source.text[source.span(calls[0])[1] : source.span(calls[-1])[0]]
    return bool(
        re.search(in_place, source.code(source.scope(calls[0])))
        or re.search(r"\.(eval|train)\(", between)
    )


COMPUTE_ONCE = Rewrite(
    "compute_once",
    "Compute a repeated result once",
    _compute_once,
    lambda scene, share: (
        0.6 * sum(scene.line_shares.get(location, 0.0) for location in scene.repeated)
    ),
)
