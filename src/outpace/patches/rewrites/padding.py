"""Skips the work on padding."""

import itertools

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.diagnose.recording import ModelSite
from outpace.patches.flow import only
from outpace.patches.rewrites import model_site
from outpace.patches.rewrites.rewrite import Edits, Rewrite, helper, training_loops
from outpace.patches.source import Source, dotted

_TRIM = '''
def trim_padding(model, args, inputs):
    """In training, drop the last columns of a batch if they hold only padding."""
    mask = inputs.get("attention_mask")
    if model.training and not args and mask is not None and mask.dim() == 2:
        length = int(mask.any(0).nonzero().max()) + 1
        padded = [k for k, v in inputs.items() if getattr(v, "shape", ())[:2] == mask.shape]
        return args, {**inputs, **{k: inputs[k][:, :length].contiguous() for k in padded}}
'''
_PACK = '''
def pack_rows(model, args, inputs):
    """In training, join a batch's samples into one row with no padding.

    transformers finds where each begins by its positions, and attends only within it.
    """
    mask = inputs.get("attention_mask")
    trains = model.training and inputs.get("labels") is not None
    if not trains or args or mask is None or mask.dim() != 2:
        return None
    kept = mask.bool()
    inputs = dict(inputs, attention_mask=None, use_cache=False)
    if inputs.get("position_ids") is None:
        inputs["position_ids"] = mask.new_ones(mask.shape).cumsum(1) - 1
    inputs["labels"] = inputs["labels"].masked_fill(kept.cumsum(1) == 1, -100)
    padded = [k for k, v in inputs.items() if getattr(v, "shape", ())[:2] == mask.shape]
    return args, {**inputs, **{k: inputs[k][kept][None] for k in padded}}
'''
_WITHOUT = '''
def without_padding(batch, pad={pad}):
    """Drop the last columns of a batch if they hold only padding, and no label."""
    if {torch}.is_tensor(batch):
        return without_padding([batch])[0]
    if not (hasattr(batch, "keys") or type(batch) is list):
        return batch
    parts = dict(batch if hasattr(batch, "keys") else enumerate(batch))
    parts = {{key: t for key, t in parts.items() if {torch}.is_tensor(t) and t.dim() > 1}}
    ids, *others = [t for t in parts.values() if t.dtype in ({torch}.int32, {torch}.int64)]
    used = (ids != pad).any(0)
    for other in others:
        if other.shape == ids.shape:
            used |= ((other != pad) & (other > 0)).any(0)
    length = int(used.nonzero().max()) + 1 if used.any() else len(used)
    for key, tensor in parts.items():
        if tensor.shape[:2] == ids.shape:
            batch[key] = tensor[:, :length].contiguous()
    return batch
'''


def _hook(source: Source, site: ModelSite, line: cst.CSTNode, name: str, code: str) -> Edits:
    if source.is_free(name):
        # It must run before any hook that reads the labels.
        hook = f"register_forward_pre_hook({name}, with_kwargs=True, prepend=True)"
        yield helper(source, line, code)
        yield source.before(line, f"{site.name}.{hook}")


def _trim(source: Source, scene: Scene) -> Edits:
    for site, statement in model_site.located(source, scene):
        if site.is_transformers:
            yield from _hook(source, site, statement, "trim_padding", _TRIM)


def _pack(source: Source, scene: Scene) -> Edits:
    # Only a batch of several rows shows whether this model keeps packed samples apart.
    has_several_rows = scene.padded_share > scene.trimmable_share
    for site, statement in model_site.located(source, scene):
        if site.takes_shifted_labels and site.reads_packed_rows and has_several_rows:
            yield from _hook(source, site, statement, "pack_rows", _PACK)


def _trim_batches(source: Source, scene: Scene) -> Edits:
    site = model_site.of(scene)
    if scene.unused_pad is None or (site and site.is_transformers):
        return
    for loop in training_loops(source, scene)[-1:] if source.is_free("without_padding") else ():
        if found := _batch_in(source, loop):
            names, next_statement = found
            torch, imports = source.spell("torch")
            definition = _WITHOUT.format(torch=torch, pad=scene.unused_pad)
            given = f"[{names}]" if "," in names else names
            yield from (*imports, helper(source, loop, definition))
            yield source.before(next_statement, f"{names} = without_padding({given})")


def _batch_in(source: Source, loop: cst.For | cst.While) -> tuple[str, cst.CSTNode] | None:
    """Return the code of the names that hold an iteration's batch, and the statement after them.

    They are the loop's own, or in a loop that only counts, the first that a call gives together.
    """
    body = list(loop.body.body) if isinstance(loop.body, cst.IndentedBlock) else []
    found: list[tuple[cst.CSTNode, cst.CSTNode]] = []
    if isinstance(loop, cst.For) and "range(" not in source.code(loop.iter) and body:
        target: cst.CSTNode = loop.target
        if "enumerate(" in source.code(loop.iter) and isinstance(target, cst.Tuple):
            target = target.elements[-1].value
        found.append((target, body[0]))
    for statement, following in itertools.pairwise(body):
        line = only(statement)
        if isinstance(line, cst.Assign) and isinstance(line.value, cst.Call):
            found += [
                (t.target, following) for t in line.targets if isinstance(t.target, cst.Tuple)
            ]
    for batch, after in found[:1]:
        parts = [e.value for e in batch.elements] if isinstance(batch, cst.Tuple) else [batch]
        if all(names := list(map(dotted, parts))):
            return ", ".join(names), after
    return None


TRIM_PADDING = Rewrite(
    "trim_padding",
    "Pad only to each batch's longest sample",
    _trim,
    lambda scene, share: 0.8 * scene.trimmable_share,
    group="padding",
)
PACK_ROWS = Rewrite(
    "pack_rows",
    "Join each batch's samples into one row, with no padding",
    _pack,
    # Attention over the longer row costs some of what is saved.
    lambda scene, share: 0.65 * scene.padded_share,
    group="padding",
    is_a_guess=True,
)
TRIM_BATCHES = Rewrite(
    "trim_batches",
    "Cut each training batch to its longest sample",
    _trim_batches,
    lambda scene, share: 0.8 * scene.trimmable_share,
    is_a_guess=True,
)
