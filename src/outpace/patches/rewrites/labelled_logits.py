"""Skips the logits that have no label."""

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.patches.rewrites import chunked_loss, model_site
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at, helper
from outpace.patches.source import Source

_SELECT = '''
def select_labels(model, args, inputs):
    """In training, keep only the positions whose next token has a label."""
    output_layer = model.get_output_embeddings()
    output_layer.labelled = None
    if model.training and inputs.get("labels") is not None and "shift_labels" not in inputs:
        targets = inputs["labels"].roll(-1, 1)
        targets[:, -1] = -100
        output_layer.labelled = targets != -100
        return args, {**inputs, "shift_labels": targets[output_layer.labelled][None]}


def select_rows(output_layer, args):
    labelled = vars(output_layer).pop("labelled", None)
    return args if labelled is None else (args[0][labelled][None],)
'''
_LOSS = '''
def labelled_cross_entropy(head, hidden, targets, ignore_index=-100):
    """The mean cross-entropy of `head(hidden)`, with no logits for the ignored targets."""
    labelled = targets != ignore_index
    return {cross_entropy}(head(hidden.flatten(0, -2)[labelled]), targets[labelled])
'''


def definition(source: Source, call: cst.Call) -> Edits:
    """Yield the edit that defines `labelled_cross_entropy`, in place of this call."""
    yield helper(source, call, _LOSS.format(cross_entropy=source.code(call.func)))


def _select(source: Source, scene: Scene) -> Edits:
    for site, statement in model_site.located(source, scene):
        if (
            site.takes_shifted_labels
            and source.is_free("select_labels")
            and source.is_free("select_rows")
        ):
            yield helper(source, statement, _SELECT)
            yield source.before(
                statement,
                f"{site.name}.register_forward_pre_hook(select_labels, with_kwargs=True)\n"
                f"{site.name}.get_output_embeddings().register_forward_pre_hook(select_rows)",
            )
            return
    for call in (
        at(source, scene.active, cst.Call) if source.is_free("labelled_cross_entropy") else ()
    ):
        if found := chunked_loss.head_and_loss(source, call):
            arguments, removals = found
            yield from definition(source, call)
            yield from (*removals, source.replace(call, f"labelled_cross_entropy({arguments})"))
            return


LABELLED_LOGITS = Rewrite(
    "labelled_logits",
    "Compute logits only where there are labels",
    _select,
    lambda scene, share: 0.9 * scene.ignored_logits_share,
)
