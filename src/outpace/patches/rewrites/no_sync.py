"""Makes DDP reduce the gradients only after an update's last micro-batch."""

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.job.patch import lines_of
from outpace.patches.flow import Flow
from outpace.patches.rewrites.rewrite import (
    Edits,
    Rewrite,
    calls_to,
    optimizer_steps,
    training_loops,
)
from outpace.patches.source import Source, dotted, walk, within


def _skip_reductions(source: Source, scene: Scene) -> Edits:
    loops = training_loops(source, scene)
    if scene.reductions < 2 or not loops or calls_to(loops[0], "no_sync"):
        return
    loop = loops[-1]
    wrapped = _wrapped_names(source)
    statements = list(loop.body.body)
    passes = [
        index for index, statement in enumerate(statements) if calls_to(statement, "backward")
    ]
    names = map(dotted, walk(loop))
    model = next((n for n in names if n in wrapped or (not wrapped and n.endswith("model"))), None)
    if len(passes) != 1 or model is None or not isinstance(loop.body, cst.IndentedBlock):
        return
    first = next(
        i for i, statement in enumerate(statements) if model in map(dotted, walk(statement))
    )
    last = _last_batch_condition(source, loop, first, passes[0])
    spans_lines = any(
        "\n" in source.code(text) for s in statements for text in within(s, cst.SimpleString)
    )
    # Another step, as for an epoch's last few batches, would take gradients that were not reduced.
    steps = optimizer_steps(source.scope(loop))
    if len(steps) > 1 or last is None or first > passes[0] or spans_lines:
        return
    nothing, imports = source.spell("contextlib.nullcontext")
    # Where it is wrapped only sometimes, the plain model must still work.
    no_sync = (
        f"{model}.no_sync()" if wrapped.get(model) else f'getattr({model}, "no_sync", {nothing})()'
    )
    old = source.replace_lines(statements[first], statements[passes[0]], "")
    inner = [
        source.module.default_indent + line if line.strip() else line
        for line in lines_of(source.text[old.start : old.end])
    ]
    indent = source.indent(statements[first])
    header = f"{indent}with {nothing}() if {last} else {no_sync}:{source.newline}"
    yield from (*imports, old.model_copy(update={"text": header + "".join(inner)}))


def _wrapped_names(source: Source) -> dict[str, bool]:
    """Return the names that are assigned a DDP model, each with whether that is unconditional."""
    return {
        dotted(node.targets[0].target): not source.around(node, cst.If)
        for node in source.all(cst.Assign)
        if source.operation(node.value).name == "DistributedDataParallel"
    }


def _last_batch_condition(
    source: Source, loop: cst.For | cst.While, first: int, backward: int
) -> str | None:
    """Return code for whether the optimizer steps after this micro-batch, or None if unknown."""
    flow = Flow(source, loop.body.body[first])
    stepping = [
        index for index, statement in enumerate(flow.statements) if calls_to(statement, "step")
    ]
    if stepping:
        guard = flow.statements[stepping[0]]
        if not isinstance(guard, cst.If) or guard.orelse or stepping[0] <= backward:
            return None
        between = [
            call
            for statement in flow.statements[first : stepping[0]]
            for call in within(statement, cst.Call)
        ]
        # A method call in between may change an object that the test reads.
        receivers = {dotted(call.func).rpartition(".")[0] for call in between}
        tested = set(map(dotted, walk(guard.test))) - {""}
        if flow.is_unchanged(guard.test, first, stepping[0]) and not receivers & tested:
            return source.code(guard.test)
        return None
    leaves_early = any(isinstance(node, cst.Break | cst.Continue) for node in walk(loop))
    if (
        not isinstance(loop, cst.For)
        or not isinstance(loop.iter, cst.Call)
        or len(loop.iter.args) != 1
        or leaves_early
    ):
        return None
    over = loop.iter.args[0].value
    if dotted(loop.iter.func) == "range" and isinstance(loop.target, cst.Name):
        return f"{loop.target.value} == {source.atom(over)} - 1"
    if (
        dotted(loop.iter.func) == "enumerate"
        and isinstance(loop.target, cst.Tuple)
        and dotted(over)
    ):
        return f"{source.code(loop.target.elements[0].value)} == len({dotted(over)}) - 1"
    return None


NO_SYNC = Rewrite(
    "no_sync",
    "Reduce gradients once an update",
    _skip_reductions,
    lambda scene, share: (
        scene.phase_shares.get("communication", 0.0) * (1 - 1 / max(scene.reductions, 1))
    ),
    mechanism="no_sync",
)
