"""Lets a tensor broadcast where the code makes copies of it."""

import ast
from collections.abc import Iterator

from outpace.diagnose.profile import Scene
from outpace.patches import syntax
from outpace.patches.script import Script
from outpace.patches.syntax import atom, code, expression
from outpace.patches.tested.proposal import Proposal, TestedRewrite, Version


def _dropped(node: ast.expr) -> ast.expr | None:
    call = syntax.method(node)
    return syntax.rewritten(call[0], _dropped) if call and call[1] in ("repeat", "tile") else None


def _expanded(node: ast.expr) -> ast.expr | None:
    call = syntax.method(node)
    if not (call and call[1] == "repeat" and len(call[2]) > 1):
        return None
    sizes = ("-1" if code(size) == "1" else code(size) for size in call[2])
    return expression(f"{atom(syntax.rewritten(call[0], _expanded))}.expand({', '.join(sizes)})")


def _as_a_number(node: ast.expr) -> ast.expr | None:
    """Return the one value of `c * torch.ones_like(x)`, `torch.zeros_like(x)` and their like."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult):
        for ones, other in ((node.left, node.right), (node.right, node.left)):
            if (call := syntax.method(ones)) and call[1] == "ones_like":
                return other
    call = syntax.method(node)
    if call and call[1] == "full_like" and call[2]:
        return call[2][0]
    values = {"zeros_like": "0.0", "ones_like": "1.0"}
    return expression(values[call[1]]) if call and call[1] in values else None


_CHANGES: tuple[syntax.Change, ...] = (_dropped, _expanded, _as_a_number)


def _proposals(script: Script, scene: Scene) -> Iterator[Proposal]:
    lines = sorted(script.source.lines_at([*scene.copies, *scene.constants]))
    for statement in dict.fromkeys(map(script.statement_at, lines)):
        if not isinstance(statement, ast.Assign | ast.AugAssign | ast.Return):
            continue
        changed = (syntax.rewritten(statement, change) for change in _CHANGES)
        versions = [
            Version([script.replace(statement, statement, [new])])
            for new in changed
            if code(new) != code(statement)
        ]
        # The block takes in every use of the result, which may have another shape now.
        body = script.siblings(statement)
        later = body[body.index(statement) :]
        names = syntax.assigned([statement])
        users = [line for line in later if syntax.read_first([line]) & names]
        if versions:
            yield Proposal(script, statement, [statement, *users][-1], versions)


BROADCAST = TestedRewrite("broadcast", "Broadcast in place of copies", _proposals)
