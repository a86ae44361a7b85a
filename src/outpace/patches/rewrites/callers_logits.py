"""Skips the logits that have no label, where the model returns them and its caller has the loss."""

import re

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.patches.flow import Flow
from outpace.patches.rewrites import chunked_loss, labelled_logits
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at, helper
from outpace.patches.script import Script
from outpace.patches.source import Source, dotted

_CROSS_ENTROPY = re.compile(r"[\w.]*\bCrossEntropyLoss\(")
_HELPERS = '''
def hidden_states(model, output_layer, /, *args, **kwargs):
    """Call the model as far as its output layer, and return that layer's input."""
    from unittest import mock

    versions = {}

    def passed_on(hidden):
        versions[id(hidden)] = hidden._version
        return hidden

    with mock.patch.object(output_layer, "forward", passed_on):
        hidden = model(*args, **kwargs)
    if versions != {id(hidden): hidden._version}:
        raise RuntimeError("The model must return its output layer's result unchanged.")
    return hidden


def where_labelled(output_layer, hidden, targets, ignore_index=-100):
    """The logits and the targets of the positions that have a label."""
    labelled = targets != ignore_index
    return output_layer(hidden.flatten(0, -2)[labelled]), targets[labelled]
'''


def _select(source: Source, scene: Scene) -> Edits:
    if not (scene.output_layer and all(map(source.is_free, ("hidden_states", "where_labelled")))):
        return
    for loss in at(source, [scene.loss_location], cst.Call):
        if edits := list(_in_place_of(source, loss, scene.output_layer)):
            yield from edits
            return


def _ignored_index(source: Source, loss: cst.Call) -> list[str] | None:
    """Return the code of the ignored label, if one is named, or None if the call is no loss."""
    operation = source.operation(loss)
    if operation.name == "cross_entropy":
        named = operation.keywords.get("ignore_index")
        return [source.code(named)] if named else []
    name = dotted(loss.func)
    is_a_module = name and len(loss.args) == 2 and not source.meaning(loss.func)
    # Under other flags the name may hold a loss that counts the ignored positions.
    values = [
        source.code(line.value)
        for line in source.all(cst.Assign)
        if dotted(line.targets[0].target) == name
    ]
    is_torchs = all(_CROSS_ENTROPY.match(value) and " if " not in value for value in values)
    return [f"{name}.ignore_index"] if is_a_module and is_torchs else None


def _in_place_of(source: Source, loss: cst.Call, path: str) -> Edits:
    given = [argument.value for argument in loss.args if not (argument.keyword or argument.star)]
    if len(given) != 2 or (ignored := _ignored_index(source, loss)) is None:
        return
    flow = Flow(source, loss)
    origin = chunked_loss.origin_of(flow, given[0])
    call, index = origin.use
    if not (isinstance(call, cst.Call) and (model := dotted(call.func))):
        return
    rest = [(argument.value, flow.index) for argument in loss.args[1:]]
    if source.meaning(call.func) or not flow.can_merge(origin.dropped, loss, [origin.use, *rest]):
        return
    is_dotted = all(part.isidentifier() for part in path.split("."))
    layer = f"{model}.{path}" if is_dotted else f'{model}.get_submodule("{path}")'
    inputs = source.code(call).partition("(")[2]
    hidden = Script(source).names().new("hidden")
    selected = ", ".join([layer, hidden + origin.slices, source.code(given[1]), *ignored])
    others = [source.code(argument) for argument in loss.args[2:]]
    arguments = ", ".join([f"*where_labelled({selected})", *(o.rstrip(", ") for o in others)])
    calling = f"{hidden} = hidden_states({model}, {layer}, {inputs}"
    yield helper(source, call, _HELPERS)
    if index == flow.index:
        yield source.before(flow.statements[index], calling)
    else:
        yield source.replace(flow.statements[index], calling)
    yield from (source.remove(flow.statements[other]) for other in origin.dropped - {index})
    yield source.replace(loss, f"{source.code(loss.func)}({arguments})")


CALLERS_LOGITS_LABELLED = Rewrite(
    "callers_logits_labelled",
    "Compute logits only where the model's caller has labels",
    _select,
    labelled_logits.LABELLED_LOGITS.saving,
    is_a_guess=True,
)
