"""Asks a transformers model for the last position's logits, where the job reads no others."""

import ast

import libcst as cst

from outpace.diagnose.recording import split
from outpace.job.patch import Edit
from outpace.patches import syntax
from outpace.patches.inference import inserting
from outpace.patches.source import Source
from outpace.verify.inference.evidence import Caller


def edits(source: Source, caller: Caller) -> list[Edit] | None:
    line = split(caller.location)[1]
    calls = [
        call
        for call in source.all(cst.Call)
        if line in source.lines(call) and source.code(call.func) == caller.model
    ]
    if len(calls) != 1:
        return None
    scope = source.scope(calls[0])
    is_a_module = isinstance(scope, cst.Module)
    tree = ast.parse(source.module.code) if is_a_module else inserting.parsed(source, scope)
    wanted = syntax.code(syntax.expression(f"({source.code(calls[0])})"))
    parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
    found = [n for n in parents if isinstance(n, ast.Call) and syntax.code(n) == wanted]
    if found and all(_only_the_last(node, False, parents) for node in found):
        return [source.with_keyword(calls[0], "logits_to_keep", "1")]
    return None


def _only_the_last(value: ast.AST, is_logits: bool, parents: dict[ast.AST, ast.AST]) -> bool:
    """Return whether all that is read of the output, or of its logits, is the last position."""
    user = parents[value]
    if isinstance(user, ast.Attribute) and not is_logits:
        is_cache = user.attr in ("cache", "past_key_values")
        return is_cache or (user.attr == "logits" and _only_the_last(user, True, parents))
    if isinstance(user, ast.Subscript) and user.value is value:
        indices = [syntax.code(index) for index in syntax.indices(user)]
        if not is_logits:
            return indices in (["0"], ["'logits'"]) and _only_the_last(user, True, parents)
        outer = parents[user]
        if indices == ["0"] and isinstance(outer, ast.Subscript):
            indices += map(syntax.code, syntax.indices(outer))
        return indices[1:2] in (["-1"], ["-1:"])
    if isinstance(user, ast.Assign) and [type(target) for target in user.targets] == [ast.Name]:
        name = syntax.code(user.targets[0])
        reads = [
            node
            for node in parents
            if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load)
        ]
        is_copied = any(isinstance(parents[read], ast.Assign) for read in reads)
        return not is_copied and all(_only_the_last(read, is_logits, parents) for read in reads)
    return False
