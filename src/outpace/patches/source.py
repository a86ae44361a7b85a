"""One parsed Python file: the positions of its nodes, the meaning of its imports, and edits."""

import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

from outpace.diagnose.recording import split
from outpace.job.patch import Edit, lines_of

Node = TypeVar("Node", bound=cst.CSTNode)
Expression = cst.BaseExpression
_ATOMS = (cst.Name, cst.Attribute, cst.Call, cst.Subscript, cst.Integer, cst.Float)
_LIBRARIES = ("torch.", "math.", "numpy.")


class Operation(NamedTuple):
    """A call in normal form, in which `x.pow(2)` and `torch.pow(x, 2)` are the same."""

    name: str
    arguments: list[Expression]
    keywords: dict[str, Expression]

    def get(self, position: int, *names: str) -> Expression | None:
        """Return the argument at this position, or else the one under any of these keywords."""
        given = self.arguments[position : position + 1] or [
            self.keywords[n] for n in names if n in self.keywords
        ]
        return given[0] if given else None


NO_OPERATION = Operation("", [], {})


def walk(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """Yield the node and all nodes inside it, outer ones first."""
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending += reversed(node.children)


def within(node: cst.CSTNode, kind: type[Node]) -> list[Node]:
    return [inner for inner in walk(node) if isinstance(inner, kind)]


def dotted(node: cst.CSTNode | None) -> str:
    """Return the text of a name such as `a.b.c`, or an empty string for any other node."""
    if isinstance(node, cst.Attribute) and (owner := dotted(node.value)):
        return f"{owner}.{node.attr.value}"
    return node.value if isinstance(node, cst.Name) else ""


def number(node: cst.CSTNode | None) -> float | None:
    """Return the value of a numeric literal, which may be negated, or None for any other node."""
    if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Minus):
        return None if (inner := number(node.expression)) is None else -inner
    return float(node.evaluated_value) if isinstance(node, cst.Integer | cst.Float) else None


class Source:
    """A parsed Python file. The constructor raises ValueError for text that is not Python."""

    def __init__(self, name: str, text: str) -> None:
        self.name = name
        self.text = text
        body = text.removeprefix("\ufeff")
        try:
            self.module = cst.parse_module(body)
            wrapper = MetadataWrapper(self.module, unsafe_skip_copy=True)
            self._positions = wrapper.resolve(PositionProvider)
        except cst.ParserSyntaxError as error:
            raise ValueError(
                f"line {error.raw_line}: {error.message.splitlines()[0][:120]}"
            ) from None
        except (RecursionError, cst.CSTValidationError) as error:
            raise ValueError(str(error)[:120]) from None
        self.newline = self.module.default_newline
        self._starts = list(
            itertools.accumulate(map(len, lines_of(body)), initial=len(text) - len(body))
        )
        self.nodes = list(walk(self.module))
        self._parents = {child: node for node in self.nodes for child in node.children}
        self._imports = dict(itertools.chain(*map(_imported, self.nodes)))
        self._at_the_top = [
            n
            for n in self.nodes
            if any(_imported(n)) and self.parent(self.parent(n)) is self.module
        ]

    @functools.cached_property
    def _rebound(self) -> set[str]:
        """The names that are assigned or are parameters, as `F` is in `B, T, F = x.shape`."""
        binding = (cst.AssignTarget, cst.AnnAssign, cst.For, cst.CompFor, cst.NamedExpr)
        targets = [
            name
            for node in self.nodes
            if isinstance(node, binding)
            for name in within(node.target, cst.Name)
            if not isinstance(self.parent(name), cst.Attribute)
        ]
        return {
            name.value
            for name in (*targets, *(parameter.name for parameter in self.all(cst.Param)))
        }

    def all(self, kind: type[Node]) -> list[Node]:
        return [node for node in self.nodes if isinstance(node, kind)]

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._parents.get(node, self.module)

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        while node is not self.module:
            yield (node := self.parent(node))

    def around(self, node: cst.CSTNode, kind: type[Node]) -> Node | None:
        """Return the innermost node of this kind that encloses the node."""
        return next((outer for outer in self.ancestors(node) if isinstance(outer, kind)), None)

    def scope(self, node: cst.CSTNode) -> cst.CSTNode:
        return self.around(node, cst.FunctionDef) or self.module

    def lines(self, node: cst.CSTNode) -> range:
        position = self._positions[node]
        return range(position.start.line, position.end.line + 1)

    def lines_at(self, locations: Iterable[str]) -> set[int]:
        """Return the line numbers of those locations that are in this file."""
        return {line for file, line, _ in map(split, locations) if file == self.name}

    def line_at(self, offset: int) -> int:
        return bisect.bisect_right(self._starts, offset)

    def span(self, node: cst.CSTNode) -> tuple[int, int]:
        """Return the node's start and end offsets in the text, without its own parentheses."""
        start = self._positions[node].start
        end = self._positions[node].end
        return self._starts[start.line - 1] + start.column, self._starts[end.line - 1] + end.column

    def code(self, node: cst.CSTNode) -> str:
        start, end = self.span(node)
        return self.text[start:end]

    def atom(self, node: cst.CSTNode) -> str:
        """Return the node's code, in parentheses where it needs them beside an operator."""
        return self.code(node) if isinstance(node, _ATOMS) else f"({self.code(node)})"

    def indent(self, statement: cst.CSTNode) -> str:
        return self.text[self._starts[self.lines(statement).start - 1] : self.span(statement)[0]]

    def meaning(self, node: cst.CSTNode | None) -> str:
        """Return the full name of something imported, such as `torch.nn.functional.gelu`.

        For anything else, return an empty string.
        """
        first, dot, rest = dotted(node).partition(".")
        return self._imports[first] + dot + rest if first in self._imports else ""

    def operation(self, node: cst.CSTNode | None) -> Operation:
        """Return a call of a torch, math or numpy function, or of a method, as an `Operation`.

        For anything else, including a method of `self`, return `NO_OPERATION`.
        """
        if not isinstance(node, cst.Call) or any(argument.star for argument in node.args):
            return NO_OPERATION
        arguments = [argument.value for argument in node.args if not argument.keyword]
        keywords = {
            argument.keyword.value: argument.value for argument in node.args if argument.keyword
        }
        if (meaning := self.meaning(node.func)).startswith(_LIBRARIES):
            return Operation(meaning.rpartition(".")[2], arguments, keywords)
        if (
            isinstance(node.func, cst.Attribute)
            and not meaning
            and dotted(node.func.value) != "self"
        ):
            return Operation(node.func.attr.value, [node.func.value, *arguments], keywords)
        return NO_OPERATION

    def spell(self, meaning: str) -> tuple[str, list[Edit]]:
        """Return this file's shortest spelling of a full name, and any import that it lacks."""
        names = [
            alias + meaning[len(full) :]
            for node in self._at_the_top
            for alias, full in _imported(node)
            if f"{meaning}.".startswith(f"{full}.") and alias not in self._rebound
        ]
        if names:
            return min(names, key=len), []
        return meaning, [self.new_import(f"import {meaning.partition('.')[0]}")]

    def new_import(self, line: str) -> Edit:
        usual = [node for node in self._at_the_top if "__future__" not in self.code(node)]
        first = self.parent(usual[0]) if usual else self.module.body[-1]
        if usual and "torch" in line:
            anchor = next((n for n in reversed(usual) if "torch" in self.code(n)), usual[0])
            return self.after(self.parent(anchor), line)
        return self.before(first, line)

    def attribute_values(self, node: cst.CSTNode) -> list[Expression]:
        """Return each value that the enclosing class gives to `self.name`, also as a buffer."""
        owner = self.around(node, cst.ClassDef)
        name = dotted(node)
        found = list[Expression]()
        for inner in walk(owner) if owner and name.startswith("self.") else ():
            if isinstance(inner, cst.Assign):
                found += [
                    v
                    for t in inner.targets
                    for target, v in _paired(t.target, inner.value)
                    if target == name
                ]
            elif (
                isinstance(inner, cst.Call)
                and dotted(inner.func) == "self.register_buffer"
                and len(inner.args) > 1
            ):
                buffer_name = self.code(inner.args[0].value)[1:-1]
                if buffer_name == name[len("self.") :]:
                    found.append(inner.args[1].value)
        return found

    def replace(self, node: cst.CSTNode, text: str) -> Edit:
        start, end = self.span(node)
        return Edit(file=self.name, start=start, end=end, text=text)

    def replace_lines(self, first: cst.CSTNode, last: cst.CSTNode, text: str) -> Edit:
        start = self._starts[self.lines(first).start - 1]
        end = self._starts[self.lines(last).stop - 1]
        return Edit(file=self.name, start=start, end=end, text=text)

    def replace_numbered(self, first: int, last: int, indent: str, lines: str) -> Edit:
        """Return an edit that replaces whole lines. Four spaces in `lines` are one level."""
        start = self._starts[first - 1]
        text = self._insert(start, indent, lines).text if lines else ""
        return Edit(file=self.name, start=start, end=self._starts[last], text=text)

    def wrap(self, first: cst.CSTNode, last: cst.CSTNode, header: str) -> Edit:
        """Return an edit that indents some statements under a header, such as `with ...:`."""
        lines = range(self.lines(first).start, self.lines(last).stop)
        start = self._starts[lines[0] - 1]
        old = lines_of(self.text[start : self._starts[lines[-1]]])
        indented = "".join(self.module.default_indent * bool(line.strip()) + line for line in old)
        return self.replace_lines(
            first, last, self.indent(first) + header + self.newline + indented
        )

    def remove(self, statement: cst.CSTNode) -> Edit:
        block = self.parent(statement)
        alone = isinstance(block, cst.IndentedBlock) and len(block.body) == 1
        if alone:
            return self.replace(statement, "pass")
        return self.replace_lines(statement, statement, "")

    def before(self, statement: cst.CSTNode, lines: str) -> Edit:
        """Return an edit that inserts lines above a statement and the comments directly over it.

        Four spaces in `lines` are one level of indentation.
        """
        decorators = getattr(statement, "decorators", ())
        line = self.lines(decorators[0] if decorators else statement).start - 1
        while line > 1:
            above = self.text[self._starts[line - 1] : self._starts[line]]
            if not above.lstrip().startswith("#"):
                break
            line -= 1
        return self._insert(self._starts[line], self.indent(statement), lines)

    def after(self, statement: cst.CSTNode, lines: str) -> Edit:
        return self._insert(
            self._starts[self.lines(statement).stop - 1], self.indent(statement), lines
        )

    def _insert(self, offset: int, indent: str, lines: str) -> Edit:
        own = (line.replace("    ", self.module.default_indent) for line in lines.split("\n"))
        text = "".join((indent + line if line else "") + self.newline for line in own)
        return Edit(file=self.name, start=offset, end=offset, text=text)

    def with_keyword(self, call: cst.Call, name: str, value: str) -> Edit:
        """Return an edit that sets a keyword argument of the call, adding it if need be."""
        for argument in call.args:
            if argument.keyword and argument.keyword.value == name:
                return self.replace(argument.value, value)
        if not call.args:
            end = self.span(call)[1] - 1
            return Edit(file=self.name, start=end, end=end, text=f"{name}={value}")
        last = call.args[-1]
        end = self.span(last.value.rpar[-1] if last.value.rpar else last.value)[1]
        own_line = not self.indent(last).strip()
        gap = self.newline + self.indent(last) if own_line else " "
        return Edit(file=self.name, start=end, end=end, text=f",{gap}{name}={value}")

    def is_free(self, name: str) -> bool:
        """Return whether the name occurs nowhere in the file's code."""
        return all(node.value != name for node in self.all(cst.Name))


def _paired(target: cst.CSTNode, value: Expression) -> list[tuple[str, Expression]]:
    if isinstance(target, cst.Tuple) and isinstance(value, cst.Tuple):
        return [
            (dotted(one.value), other.value)
            for one, other in zip(target.elements, value.elements, strict=False)
        ]
    return [(dotted(target), value)]


def _imported(node: cst.CSTNode) -> Iterator[tuple[str, str]]:
    """Yield each name that an import statement binds, with the full name that it stands for."""
    if isinstance(node, cst.Import):
        for alias in node.names:
            top = alias.evaluated_name.partition(".")[0]
            if alias.evaluated_alias:
                yield alias.evaluated_alias, alias.evaluated_name
            else:
                yield top, top
    elif (
        isinstance(node, cst.ImportFrom)
        and not node.relative
        and not isinstance(node.names, cst.ImportStar)
    ):
        for alias in node.names:
            yield (
                alias.evaluated_alias or alias.evaluated_name,
                f"{dotted(node.module)}.{alias.evaluated_name}",
            )
