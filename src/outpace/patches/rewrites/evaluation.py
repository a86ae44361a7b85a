"""Evaluates without gradients, and calls the model on several batches at once."""

import ast

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.patches import syntax
from outpace.patches.rewrites import model_site
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at
from outpace.patches.script import Script
from outpace.patches.source import Source
from outpace.patches.syntax import code, expression

_NOT_ONCE = (ast.comprehension, ast.Lambda, ast.IfExp, ast.BoolOp)
_HELPER = '''
def in_larger_batches(model, batches, together=4):
    """Yield `model(inputs), rest` for each `(inputs, rest)`, with one call for several batches."""
    for _, alike in itertools.groupby(batches, lambda batch: batch[0].shape):
        while group := list(itertools.islice(alike, together)):
            inputs, rests = zip(*group)
            yield from zip(model(torch.cat(inputs)).chunk(len(group)), rests)
'''


def _without_gradients(source: Source, scene: Scene) -> Edits:
    for statement in at(source, scene.evaluates_with_gradients, cst.SimpleStatementLine):
        context, imports = source.spell("torch.no_grad")
        yield from (*imports, source.wrap(statement, statement, f"with {context}():"))


def _in_larger_batches(source: Source, scene: Scene) -> Edits:
    """Run the model ahead of the loop, which still gets each batch by itself.

    A larger `batch_size` would change every metric that is a mean of the batches' means.
    """
    lines = source.lines_at(scene.evaluates_in_a_loop)
    site = model_site.of(scene)
    if not (lines and site and source.is_free("in_larger_batches")):
        return
    script = Script(source)
    for statement in filter(None, map(script.statement_at, sorted(lines))):
        loop = script.parents[statement]
        calls = [
            node
            for node in ast.walk(statement)
            if isinstance(node, ast.Call) and model_site.is_called(node, site)
        ]
        if not isinstance(loop, ast.For) or hasattr(statement, "body") or len(calls) != 1:
            continue
        length = loop.body.index(statement)
        first = loop.body[:length]
        (call,) = calls
        if len(call.args) != 1 or call.keywords or isinstance(call.args[0], ast.Starred):
            continue
        others = (n for n in ast.walk(loop) if isinstance(n, ast.expr) and n is not call.func)
        is_mentioned = code(call.func) in map(code, others)  # as in `model.reset_state()`
        if is_mentioned or any(isinstance(node, _NOT_ONCE) for node in ast.walk(statement)):
            continue
        own = syntax.names(loop.target) | syntax.assigned(first)
        written = syntax.written(loop.body)
        if not syntax.can_run_ahead(loop, length) or (syntax.names(call) - own) & written:
            continue
        names = script.names()
        batches = names.new("evaluation_batches")
        output = names.new("model_output")
        kept = f"({', '.join(sorted(own))},)"
        giving = syntax.statements(f"yield {code(call.args[0])}, {kept}")
        preparing = ast.For(loop.target, loop.iter, [*first, *giving], [])
        definition = syntax.function(batches, [], [preparing])
        using = ast.For(
            expression(f"{output}, {kept}"),
            expression(f"in_larger_batches({code(call.func)}, {batches}())"),
            [syntax.substituted(statement, {code(call): expression(output)})],
            [],
        )
        using.body += loop.body[length + 1 :]
        yield from (*script.importing("itertools"), *script.importing("torch"))
        yield script.above(loop, _HELPER)
        yield script.replace(loop, loop, [definition, using])


EVALUATE_WITHOUT_GRADIENTS = Rewrite(
    "evaluate_without_gradients",
    "Evaluate without gradients",
    _without_gradients,
    lambda scene, share: 0.15 * scene.phase_shares.get("evaluation", 0.0),
)
LARGER_EVALUATION_BATCHES = Rewrite(
    "larger_evaluation_batches",
    "Evaluate four batches in one call",
    _in_larger_batches,
    lambda scene, share: 0.3 * scene.phase_shares.get("evaluation", 0.0),
    is_a_guess=True,
)
