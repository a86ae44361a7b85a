"""Skips or chunks the logits of a `forward` that ends in `return logits, loss`.

In training it returns None for them, so no caller that passes targets may read them.
"""

import ast
import functools
import re
from collections.abc import Callable, Iterable, Iterator

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.diagnose.recording import ModelSite
from outpace.job.patch import Edit
from outpace.patches import syntax
from outpace.patches.rewrites import chunked_loss, labelled_logits, model_site
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at
from outpace.patches.script import Script
from outpace.patches.source import Source, dotted
from outpace.patches.syntax import code

_MODEL = re.compile(r"(model|net|module|forward|^self)$")
_RESHAPES = ("view", "reshape", "flatten", "contiguous")


def _no_caller_reads_them(sources: Iterable[Source], scene: Scene) -> bool:
    site = model_site.of(scene)
    verdicts = [
        _drops_the_first(script, script.parents[call])
        for script in map(Script, sources)
        for call in ast.walk(script.tree)
        if site and isinstance(call, ast.Call) and _may_pass_targets(call, site)
    ]
    return bool(verdicts) and all(verdicts)


def _may_pass_targets(call: ast.Call, site: ModelSite) -> bool:
    is_starred = any(code(each).startswith("*") for each in (*call.args, *call.keywords))
    may_be_the_model = model_site.is_called(call, site) or _MODEL.search(code(call.func))
    return bool(may_be_the_model) and (is_starred or len(call.args) + len(call.keywords) > 1)


def _drops_the_first(script: Script, user: ast.AST) -> bool:
    if isinstance(user, ast.Subscript):
        return code(user.slice) in ("1", "-1")
    if not (isinstance(user, ast.Assign) and isinstance(user.targets[0], ast.Tuple)):
        return False
    first = user.targets[0].elts[0]
    return isinstance(first, ast.Name) and first.id not in script.read_later(user)


def _origin(node: ast.expr, earlier: list[ast.stmt]) -> tuple[ast.expr, ast.stmt | None]:
    """Follow a value back through names and reshapes. Return it, and the statement that made it."""
    maker = None
    while True:
        if (call := syntax.method(node)) and call[1] in _RESHAPES:
            node = call[0]
            continue
        found = [n for n, line in enumerate(earlier) if code(node) in syntax.assigned([line])]
        if not (found and isinstance(line := earlier[found[-1]], ast.Assign)):
            return node, maker
        node = line.value
        maker = line
        earlier = earlier[: found[-1]]


def _only_reshapes(statement: ast.stmt) -> bool:
    value = statement.value if isinstance(statement, ast.Assign) else statement
    name = call[1] if (call := syntax.method(value)) else getattr(value, "attr", "")
    return name in (*_RESHAPES, "size", "shape")


def _early_returns(source: Source, call: cst.Call, function: str) -> Iterator[Edit]:
    script = Script(source)
    line = script.statement_at(source.lines(call).start)
    branching = script.parents[line] if line else None
    if not (isinstance(line, ast.Assign) and isinstance(branching, ast.If)):
        return
    loss = line.value
    body = script.siblings(branching)
    place = body.index(branching)
    *earlier, last = script.siblings(line)
    returned = body[place + 1] if body[place + 1 :] else None
    if not (isinstance(loss, ast.Call) and last is line and isinstance(returned, ast.Return)):
        return
    head, maker = _origin(loss.args[0], [*body[:place][-1:], *earlier])
    targets, _ = _origin(loss.args[1], earlier)
    if not (isinstance(head, ast.Call) and isinstance(maker, ast.Assign) and len(head.args) == 1):
        return
    at_the_head = at(source, [f"{source.name}:{maker.lineno} "], cst.Attribute)
    names = [node for node in at_the_head if dotted(node) == code(head.func)]
    kinds = [source.operation(v).name for name in names[:1] for v in source.attribute_values(name)]
    is_plain = isinstance(targets, ast.Name) and all(
        _only_reshapes(s) or s is maker for s in earlier
    )
    pair = f"return ({code(maker.targets[0])}, {code(line.targets[0])})"
    if kinds == ["Linear"] and is_plain and code(returned) == pair:
        test = branching.test if line in branching.body else ast.UnaryOp(ast.Not(), branching.test)
        training = syntax.expression("self.training")
        condition = training if maker in earlier else ast.BoolOp(ast.And(), [training, test])
        ignored = [code(keyword.value) for keyword in loss.keywords]
        arguments = [code(head.func), code(head.args[0]), f"{code(targets)}.flatten()", *ignored]
        early = f"if {code(condition)}: return None, {function}({', '.join(arguments)})"
        yield script.replace(maker, maker, [*syntax.statements(early), maker])


def _edits(
    function: str,
    define: Callable[[Source, cst.Call], Edits],
    locations: Callable[[Scene], list[str]],
    source: Source,
    scene: Scene,
) -> Edits:
    for call in at(source, locations(scene), cst.Call) if source.is_free(function) else ():
        is_plain = chunked_loss.is_a_plain_loss(source, call)
        if is_plain and (edits := list(_early_returns(source, call, function))):
            yield from (*define(source, call), *edits)
            return


UNREAD_LOGITS_LABELLED = Rewrite(
    "unread_logits_labelled",
    "In training, compute logits only where there are labels, and do not return them",
    functools.partial(
        _edits, "labelled_cross_entropy", labelled_logits.definition, lambda s: s.active
    ),
    labelled_logits.LABELLED_LOGITS.saving,
    is_a_guess=True,
    applies=_no_caller_reads_them,
)
UNREAD_LOGITS_CHUNKED = Rewrite(
    "unread_logits_chunked",
    "In training, compute the loss in chunks, and do not return the logits",
    functools.partial(_edits, "chunked_cross_entropy", chunked_loss.definition, chunked_loss.large),
    chunked_loss.CHUNKED_LOSS.saving,
    mechanism="chunked_loss",
    is_a_guess=True,
    applies=_no_caller_reads_them,
)
