"""Selects and stores the rows of all a loop's iterations at once, as for routed experts.

The backward pass of every `x[rows]` and `y[rows] += ...` fills a whole tensor like `x` or `y`.
Each expert is still called on its own rows, so one that the job skips still gets no gradient.
"""

import ast
import copy
from collections.abc import Iterator

from outpace.patches import syntax
from outpace.patches.syntax import code, expression
from outpace.patches.tested.vmapping import NotBatchable

HELPERS = {
    "select_once": '''
def select_once(tensor, selections):
    """`[tensor[each] for each in selections]`, with one index."""
    if not selections:
        return []
    rows = row_numbers(selections)
    flat = tensor.flatten(0, selections[0].dim() - 1)
    return flat.index_select(0, torch.cat(rows) % len(flat)).split([len(each) for each in rows])
''',
    "store_once": '''
def store_once(store, tensor, parts):
    """Store or add the values of each `(selection, values)` in the tensor, with one call."""
    if parts:
        selections, values = zip(*parts)
        flat = tensor.view(-1, *tensor.shape[selections[0].dim() :])
        rows = torch.cat(row_numbers(selections)) % len(flat)
        store(flat, 0, rows, torch.cat(values).to(tensor.dtype))
''',
    "row_numbers": """
def row_numbers(selections):
    return [s.flatten().nonzero()[:, 0] if s.dtype == torch.bool else s for s in selections]
""",
}


def selected_once(loop: ast.For, names: syntax.Names) -> list[ast.stmt]:
    """Return the loop in two: the first finds each iteration's rows, and the second uses them."""
    varying = syntax.written([loop])
    reads = {
        code(node): (node, rows)
        for statement in loop.body
        for node in _outside_of_options(statement, varying)
        if isinstance(node, ast.Subscript)
        and isinstance(node.ctx, ast.Load)
        and not syntax.names(node.value) & varying
        and (rows := _rows(node, loop))
    }
    needed = syntax.names(*(rows for _, rows in reads.values()))
    written = [syntax.written([line]) for line in loop.body]
    length = max((n for n, each in enumerate(written, 1) if each & needed), default=0)
    first = loop.body[:length]
    rest = copy.deepcopy(loop.body[length:])
    later = {code(node) for statement in rest for node in ast.walk(statement)}
    reads = {text: read for text, read in reads.items() if text in later}
    if not (reads and syntax.can_run_ahead(loop, length)):
        raise NotBatchable
    kept = ", ".join(sorted(syntax.names(loop.target) | syntax.assigned(first)))
    routes = names.new("routes")
    finding = ast.For(
        loop.target, loop.iter, [*first, *syntax.statements(f"{routes}.append(({kept},))")], []
    )
    lines = [f"{routes} = []", code(finding)]
    parts = {}
    values = {}
    for text, (node, rows) in reads.items():
        part = names.new(f"{syntax.noun(node.value)}_part")
        parts[part] = names.new(f"{part}s")
        selections = f"[{code(rows)} for ({kept},) in {routes}]"
        lines.append(f"{parts[part]} = select_once({code(node.value)}, {selections})")
        values[text] = expression(f"{part}[None]" if _has_a_new_dimension(node) else part)
    rest = [syntax.substituted(statement, values) for statement in rest]
    before, after = _stored_once(rest, loop, names)
    target = expression(f"({kept},), {', '.join(parts)}")
    using = ast.For(target, expression(f"zip({routes}, {', '.join(parts.values())})"), rest, [])
    return syntax.statements("\n".join([*lines, *before, code(using), *after]))


def _outside_of_options(node: ast.AST, varying: set[str]) -> Iterator[ast.AST]:
    """Yield the nodes under no condition but those on the iteration, such as `if mask.any()`."""
    is_a_branch = isinstance(node, ast.If | ast.IfExp)
    test = getattr(node, "test", node)
    if not (isinstance(test, ast.BoolOp) or (is_a_branch and not syntax.names(test) & varying)):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _outside_of_options(child, varying)


def _has_a_new_dimension(node: ast.Subscript) -> bool:
    return code(syntax.indices(node)[0]) == "None"


def _rows(node: ast.Subscript, loop: ast.For) -> ast.expr | None:
    """Return the `rows` of `x[rows]`, `x[rows, :]` or `x[None, rows]`, if the loop computes it."""
    rows, *others = syntax.indices(node)[_has_a_new_dimension(node) :] or [node]
    is_computed = syntax.names(rows) & syntax.assigned(loop.body) or (
        isinstance(rows, ast.Compare) and syntax.names(rows) & syntax.names(loop.target)
    )
    is_plain = not isinstance(rows, ast.Slice) and {*map(code, others)} <= {":", "..."}
    return rows if is_computed and is_plain else None


def _stored_once(
    body: list[ast.stmt], loop: ast.For, names: syntax.Names
) -> tuple[list[str], list[str]]:
    """Make the body collect what it stores in rows. Return the lines before and after the loop."""
    before = []
    after = []
    branches = [node.body for node in body if isinstance(node, ast.If)]
    for block in (body, *branches):
        for number, statement in enumerate(block):
            if isinstance(statement, ast.AugAssign) and isinstance(statement.op, ast.Add):
                target: ast.expr = statement.target
                store = "index_add_"
            elif isinstance(statement, ast.Assign) and len(statement.targets) == 1:
                target = statement.targets[0]
                store = "index_copy_"
            else:
                continue
            if not (isinstance(target, ast.Subscript) and (rows := _rows(target, loop))):
                continue
            tensor = code(target.value)
            uses = [n for s in body for n in ast.walk(s) if getattr(n, "id", "") == tensor]
            if len(uses) == 1 and tensor not in syntax.assigned([loop]):
                parts = names.new(f"{tensor}_parts")
                pair = f"{code(rows)}, {code(statement.value)}"
                block[number] = syntax.statements(f"{parts}.append(({pair}))")[0]
                before.append(f"{parts} = []")
                after.append(f"store_once(torch.Tensor.{store}, {tensor}, {parts})")
    return before, after
