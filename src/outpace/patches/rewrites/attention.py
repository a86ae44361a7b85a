"""Replaces hand-written attention with `scaled_dot_product_attention` or FlexAttention.

FlexAttention is offered where the mask is sparse.
"""

import re
from collections.abc import Iterable

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.job.patch import Edit
from outpace.patches.flow import Use
from outpace.patches.rewrites import masks, written_attention
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at, helper
from outpace.patches.rewrites.written_attention import Attention
from outpace.patches.source import Source, number

_LONGEST_LINE = 110
_CACHE = re.compile(r"\b(con)?cat\w*\(|cache|_past|past_", re.IGNORECASE)
_ALL_MASKED = "# A query with every key masked gives zeros here, not the mean of the values."
_FLEX = '''
_flex_attention = {torch}.compile(flex_attention)


def sparse_attention(query, key, value, allowed, scale=None):
    """Attention that skips the blocks which the boolean mask rules out."""
    allowed = allowed[(None,) * (4 - allowed.dim())]
    whole = allowed.expand(*query.shape[:3], key.size(2))
    blocks = create_block_mask(
        lambda b, h, i, j: whole[b, h, i, j], *allowed.shape[:2], *whole.shape[2:], query.device
    )
    return _flex_attention(query, key, value, block_mask=blocks, scale=scale)
'''


def _to_sdpa(source: Source, scene: Scene) -> Edits:
    for found in written_attention.find(source, scene):
        options, uses, built_by = _mask_options(found)
        differs = found.mask is not None and found.mask.finite and "is_causal" not in options[0]
        learnt = any(
            "Parameter" in source.code(v)
            for use, _ in found.factors
            for v in source.attribute_values(use[0])
        )
        # Before torch 2.5, a row that is all masked gives NaN.
        if learnt or (differs and scene.torch_version < (2, 5)):
            continue
        options += [f"dropout_p={found.dropout}"] if found.dropout else []
        function, imports = source.spell("torch.nn.functional.scaled_dot_product_attention")
        # Remove the statements that built the mask too, unless something else needs them.
        for also in (built_by, set()):
            if edits := _replaced(found, function, options, uses, also):
                remark = source.before(found.flow.statements[found.flow.index], _ALL_MASKED)
                yield from imports
                if differs:
                    yield remark
                yield from edits
                break


def _mask_options(found: Attention) -> tuple[list[str], list[Use], set[int]]:
    """Return the call's mask arguments, what they read, and the statements no longer needed."""
    mask = found.mask
    source = found.flow.source
    built_by = set[int]()
    given = (mask.blocked or mask.added) if mask else None
    if mask is None or given is None:
        return [], [], built_by
    tests = [mask.condition] if mask.condition else []
    if found.bias:
        bias = source.code(found.bias[0])
        allowed = source.code(given[0]) if mask.inverted else masks.allowed(source, given[0])
        code = f'{source.atom(found.bias[0])}.where({allowed}, float("-inf"))'
        code += f" if {source.code(tests[0][0])} else {bias}" if tests else ""
        return [f"attn_mask={code}"], [given, found.bias, *tests], set()
    # With earlier keys in a cache, `is_causal` would show a lone query only the first of them.
    cached = _CACHE.search(source.code(source.scope(found.node)))
    if (
        mask.blocked
        and not cached
        and masks.blocks_the_future(found.flow, *given, built_by) is (not mask.inverted)
    ):
        is_causal = f"bool({source.code(tests[0][0])})" if tests else "True"
        return [f"is_causal={is_causal}"], tests, built_by
    code = source.code(given[0]) if mask.added or mask.inverted else masks.allowed(source, given[0])
    code += f" if {source.code(tests[0][0])} else None" if tests else ""
    return [f"attn_mask={code}"], [given, *tests], set()


def _scale_options(found: Attention) -> tuple[list[str], list[Use]]:
    """Return the call's `scale` argument and what it reads. The default scale needs none."""
    source = found.flow.source
    written = "".join(
        f" {'/' if divides else '*'} {source.atom(use[0])}" for use, divides in found.factors
    )
    names = "|".join(re.escape(source.code(use[0])) for use in (found.query, found.key))
    plain = re.sub(rf"\b({names})\.(size\(-1\)|shape\[-1\])", "d", written)
    if re.fullmatch(
        r"(\*1(\.0?)?)?/(math\.sqrtd|d\*\*0?\.5)|\*d\*\*-0?\.5", re.sub(r"[ ()]", "", plain)
    ):
        return [], []
    only = len(found.factors) == 1 and not found.factors[0][1]
    scale = source.code(found.factors[0][0][0]) if only else f"1.0{written}"
    return [f"scale={scale}"], [use for use, _ in found.factors]


def _replaced(
    found: Attention, function: str, options: list[str], uses: list[Use], also: set[int]
) -> list[Edit]:
    """Return the edits that make the attention one call, or none if its steps cannot be merged."""
    flow = found.flow
    source = found.flow.source
    scale, scale_uses = _scale_options(found)
    kept = [found.query, found.key, (found.value, flow.index), *found.uses, *uses, *scale_uses]
    if not flow.can_merge(found.dropped | also, found.node, kept):
        return []
    tensors = [source.code(node) for node in (found.query[0], found.key[0], found.value)]
    arguments = tensors + options + scale
    call = _call(source, found.node, flow.statements[flow.index], function, arguments)
    return [
        *(source.remove(flow.statements[index]) for index in found.dropped | also),
        source.replace(found.node, call),
    ]


def _call(
    source: Source,
    old: cst.CSTNode,
    statement: cst.CSTNode,
    function: str,
    arguments: Iterable[str],
) -> str:
    listed = ", ".join(arguments)
    indent = source.indent(statement)
    if len(source.indent(old)) + len(function) + len(listed) <= _LONGEST_LINE:
        return f"{function}({listed})"
    new_line = source.newline + indent
    return f"{function}({new_line}{source.module.default_indent}{listed}{new_line})"


def _to_flex(source: Source, scene: Scene) -> Edits:
    """Yield edits that use FlexAttention where a mask is sparse.

    FlexAttention has no backward pass on CPU or MPS, and no dropout.
    """
    if (
        scene.device not in ("cuda", "xpu")
        or scene.torch_version < (2, 6)
        or not source.is_free("sparse_attention")
    ):
        return
    edits: list[Edit] = []
    users: list[cst.CSTNode] = []
    for found in written_attention.find(source, scene):
        mask = found.mask
        plain = mask is not None and not (
            found.dropout or found.bias or mask.condition or mask.finite or mask.inverted
        )
        if mask and mask.blocked and plain and masks.is_sparse(source, mask.blocked[0]):
            new = _replaced(
                found,
                "sparse_attention",
                [masks.allowed(source, mask.blocked[0])],
                [mask.blocked],
                set(),
            )
            if new:
                edits += new
                users.append(found.node)
    for call in at(source, scene.active, cst.Call):
        operation = source.operation(call)
        given = operation.get(3, "attn_mask")
        rate = operation.get(4, "dropout_p")
        scale = operation.get(6, "scale")
        plain = operation.keywords.keys() <= {"attn_mask", "dropout_p", "scale"} and (
            not rate or number(rate) == 0
        )
        if (
            operation.name == "scaled_dot_product_attention"
            and given
            and plain
            and masks.is_sparse(source, given)
        ):
            arguments = map(
                source.code, [*operation.arguments[:3], given, *([scale] if scale else [])]
            )
            edits.append(source.replace(call, f"sparse_attention({', '.join(arguments)})"))
            users.append(call)
    if users:
        torch, imports = source.spell("torch")
        yield source.new_import(
            "from torch.nn.attention.flex_attention import create_block_mask, flex_attention"
        )
        yield from (
            *imports,
            helper(source, min(users, key=source.span), _FLEX.format(torch=torch)),
            *edits,
        )


SDPA = Rewrite(
    "sdpa",
    "Use scaled_dot_product_attention",
    _to_sdpa,
    lambda scene, share: 0.5 * share,
    mechanism="fused_attention",
)
FLEX_ATTENTION = Rewrite(
    "flex_attention",
    "Use FlexAttention for a sparse mask",
    _to_flex,
    lambda scene, share: 0.5 * share,
    mechanism="flex_attention",
    slow_start=True,
)
