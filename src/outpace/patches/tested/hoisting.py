"""Moves out of a recurrent loop what does not depend on the step before."""

import ast

from outpace.patches import syntax
from outpace.patches.syntax import atom, code, expression
from outpace.patches.tested.vmapping import NotBatchable, Vmapper

_NOT_TENSORS = {"size", "len", "range", "dim", "item", "int", "float", "append", "min", "max"}


def unbound(loop: ast.For, names: syntax.Names, least_dimension: int) -> list[ast.stmt]:
    """Return the loop with one `unbind` in place of each `x[:, t]`.

    The backward pass of every `x[:, t]` fills a whole tensor like `x` with zeros.
    """
    index = code(loop.target)
    varying = syntax.written([loop])
    called = {code(node.func) for node in ast.walk(loop) if isinstance(node, ast.Call)}
    lines = {}
    values = {}
    for node in (node for node in ast.walk(loop) if isinstance(node, ast.Subscript)):
        parts = list(map(code, syntax.indices(node)))
        others = [part for part in parts if part not in (":", "...")]
        if others != [index] or syntax.names(node.value) & varying or code(node) in called:
            continue
        place = parts.index(index)
        dimension = place - len(parts) if "..." in parts[:place] else place
        if place >= least_dimension and code(node) not in values:
            name = names.new(f"{syntax.noun(node.value)}_steps")
            lines[name] = f"{name} = {atom(node.value)}.unbind({dimension})"
            values[code(node)] = expression(f"{name}[{index}]")
    if not values:
        raise NotBatchable
    return [*syntax.statements("\n".join(lines.values())), syntax.substituted(loop, values)]


def computed_ahead(loop: ast.For, names: syntax.Names, live: set[str]) -> list[ast.stmt]:
    """Return the loop with its steps' independent parts computed before it, all at once."""
    variables = syntax.names(loop.target)
    known: dict[str, ast.expr] = {}
    varying = syntax.written(loop.body) - {"torch"}
    ahead: dict[str, ast.expr] = {}

    def change(node: ast.expr) -> ast.expr | None:
        whole = syntax.substituted(node, known)
        if syntax.names(whole) & varying or not _is_heavy(node):
            return None
        name = names.new(f"{syntax.noun(node)}_part")
        ahead[name] = whole
        return expression(name)

    body = []
    for statement in loop.body:
        is_simple = isinstance(statement, ast.Assign | ast.AugAssign | ast.Expr)
        body.append(syntax.rewritten(statement, change) if is_simple else statement)
        for name in syntax.assigned([statement]):
            known.pop(name, None)
        if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
            whole = syntax.substituted(statement.value, known)
            # A second use of a computed value must not compute it again.
            if not syntax.names(whole) & varying and not any(map(_is_heavy, ast.walk(whole))):
                known[statement.targets[0].id] = whole
    if not ahead:
        raise NotBatchable
    needed = live | {
        name for s in body for name, is_assigned in syntax.events(s) if not is_assigned
    }
    body = [
        s
        for s in body
        if not (isinstance(s, ast.Assign) and code(s.targets[0]) in known.keys() - needed)
    ]
    before = []
    stepped = {}
    for name, value in ahead.items():
        if syntax.names(value) & variables:
            stepped[name] = names.new(f"{name}s")
            listed = ast.ListComp(value, [ast.comprehension(loop.target, loop.iter, [], 0)])
            batched = Vmapper(names, stacks_lists=False).comprehension(listed)
            assert batched is not None
            before.append(f"{stepped[name]} = {code(batched)}")
        else:
            before.append(f"{name} = {code(value)}")
    new = ast.For(loop.target, loop.iter, body, loop.orelse)
    if stepped:
        new.target = ast.Tuple([loop.target, *map(expression, stepped)], ast.Store())
        new.iter = expression(f"zip({code(loop.iter)}, {', '.join(stepped.values())})")
    return syntax.statements("\n".join([*before, code(new)]))


def _is_heavy(node: ast.AST) -> bool:
    """Return whether the node is a matrix product, or a call of a module or of torch."""
    if isinstance(node, ast.BinOp):
        return isinstance(node.op, ast.MatMult) or _is_heavy(node.left) or _is_heavy(node.right)
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return False
    is_ours = syntax.root(node.func) in ("self", "torch", "F")
    is_a_product = node.func.attr in ("mm", "matmul", "bmm")
    return (is_ours or is_a_product) and node.func.attr not in _NOT_TENSORS and bool(node.args)
