"""A file as Python's own syntax tree, and edits that replace its statements."""

import ast
import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from outpace.job.patch import Edit, lines_of
from outpace.patches import syntax
from outpace.patches.source import Source


class Script:
    """A file as Python's own syntax tree, which is easier to build than LibCST's."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.tree = ast.parse(source.text.removeprefix("\ufeff"))
        self.parents = {c: node for node in ast.walk(self.tree) for c in ast.iter_child_nodes(node)}

    def names(self) -> syntax.Names:
        return syntax.Names(self._words)

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", syntax.code(self.tree)))

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            yield (node := self.parents[node])

    def statement_at(self, line: int) -> ast.stmt | None:
        """Return the innermost statement that covers a line, if it has its lines to itself."""
        found = [
            node
            for node in ast.walk(self.tree)
            if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
        ]
        own = [node for node in found if line in (node.lineno, node.end_lineno)]
        if not found or (len(own) > 1 and own[-1].lineno == (own[-2].lineno)):
            return None
        return found[-1]

    def siblings(self, statement: ast.stmt) -> list[ast.stmt]:
        parent = self.parents[statement]
        lists = (getattr(parent, name, []) for name in ("body", "orelse", "finalbody"))
        return next(body for body in lists if statement in body)

    def scope(self, node: ast.AST) -> ast.AST:
        return next((n for n in self.ancestors(node) if isinstance(n, ast.FunctionDef)), self.tree)

    def read_later(self, last: ast.stmt) -> set[str]:
        """Return the names whose values after this statement other code may read."""
        later: list[ast.stmt] = []
        found: set[str] = set()
        scope = self.scope(last)
        for node in (last, *self.ancestors(last)):
            if node is scope:
                break
            if isinstance(node, ast.stmt):
                body = self.siblings(node)
                later += body[body.index(node) + 1 :]
                if isinstance(self.parents[node], ast.For | ast.While):
                    found |= syntax.read_first([*later, *body[: body.index(node) + 1]])
        return found | syntax.read_first(later)

    def outside_of(self, statement: ast.stmt) -> list[ast.stmt]:
        """Return the simple statements that are neither in this one nor in a constructor."""
        inside = set(ast.walk(statement))
        return [
            node
            for node in ast.walk(self.tree)
            if isinstance(node, ast.stmt)
            and not hasattr(node, "body")
            and node not in inside
            and getattr(self.scope(node), "name", "") != "__init__"
        ]

    def text(self, first: ast.stmt, last: ast.stmt) -> str:
        return "".join(lines_of(self.source.text)[first.lineno - 1 : last.end_lineno])

    def replace(self, first: ast.stmt, last: ast.stmt, new: Iterable[ast.stmt]) -> Edit:
        """Return an edit that replaces whole statements. Their lines of comment move above."""
        old = self.text(first, last)
        comments = [line.strip() for line in old.splitlines() if line.lstrip().startswith("#")]
        lines = [*comments, *(line for node in new for line in syntax.code(node).splitlines())]
        indent = old[: len(old) - len(old.lstrip(" \t"))]
        return self.source.replace_numbered(
            first.lineno, last.end_lineno or 0, indent, "\n".join(filter(None, lines))
        )

    def above(self, user: ast.stmt, code: str) -> Edit:
        """Return an edit that adds top-level code above the top-level statement with `user`."""
        top = [user, *self.ancestors(user)][-2]
        holder = self.source.module.body[0]
        for statement in self.source.module.body:
            if self.source.lines(statement).start <= getattr(top, "lineno", 0):
                holder = statement
        return self.source.before(holder, code.strip("\n") + "\n\n")

    def without_unused(self, functions: list[ast.FunctionDef]) -> list[Edit]:
        """Return edits that remove the private functions which are called only once."""
        text = syntax.code(self.tree)
        return [
            self.source.replace_numbered(function.lineno, function.end_lineno or 0, "", "")
            for function in functions
            if function.name.startswith("_")
            and not function.decorator_list
            and len(re.findall(rf"\b{function.name}\b", text)) == 2
        ]

    def importing(self, module: str) -> list[Edit]:
        is_imported = any(
            alias.name.partition(".")[0] == module and not alias.asname
            for node in self.tree.body
            if isinstance(node, ast.Import)
            for alias in node.names
        )
        return [] if is_imported else [self.source.new_import(f"import {module}")]
