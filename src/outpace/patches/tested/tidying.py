"""Removes two needless ways in which a loop's iteration depends on the one before."""

import ast
import copy

from outpace.patches import syntax
from outpace.patches.syntax import atom, code, expression


def joined_once(loop: ast.For, names: syntax.Names) -> list[ast.stmt] | None:
    """Return the loop with one `cat` after it, in place of `x = torch.cat([x, y])` in it."""
    for number, statement in enumerate(loop.body):
        call = syntax.method(statement.value) if isinstance(statement, ast.Assign) else None
        if not (isinstance(statement, ast.Assign) and call and call[1] in ("cat", "concat")):
            continue
        name = code(statement.targets[0])
        parts = call[0].elts if isinstance(call[0], ast.List | ast.Tuple) else []
        others = [*loop.body[:number], *parts[1:], *loop.body[number + 1 :]]
        if len(parts) == 2 and code(parts[0]) == name and name not in syntax.names(*others):
            listed = names.new(f"{syntax.noun(parts[0])}_parts")
            new = copy.deepcopy(loop)
            new.body[number] = syntax.statements(f"{listed}.append({code(parts[1])})")[0]
            after = syntax.substituted(statement, {code(call[0]): expression(listed)})
            return [*syntax.statements(f"{listed} = [{name}]"), new, after]
    return None


def without_scratch(loop: ast.For, names: syntax.Names, others: list[ast.stmt]) -> ast.For:
    """Return the loop with a local value for each tensor that it overwrites and then reads.

    `others` is the code that may run later. A tensor that it mentions is left as it is.
    """
    mentioned = {
        code(node) for line in others for node in ast.walk(line) if isinstance(node, ast.expr)
    }
    values: dict[str, ast.expr] = {}
    new = copy.copy(loop)
    new.body = []
    for statement in loop.body:
        statement = syntax.substituted(statement, values)
        call = syntax.method(statement.value) if isinstance(statement, ast.Expr) else None
        target = code(call[0]).removesuffix(".data") if call and call[1] == "copy_" else ""
        if call and target and target not in mentioned:
            name = names.new(target.rpartition(".")[2] + "_value")
            value = f"{atom(call[2][0])}.detach().to({target}).expand_as({target})"
            statement = syntax.statements(f"{name} = {value}")[0]
            values[target] = expression(name)
        elif isinstance(statement, ast.For):
            statement = without_scratch(statement, names, others)
        new.body.append(statement)
    return new
