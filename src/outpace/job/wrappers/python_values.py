"""Evaluates the expressions from which a Python script builds a command, where they are literal."""

import ast
import itertools
import re
from collections.abc import Iterator

from outpace.job.patch import lines_of
from outpace.job.wrappers.traced import (
    UNKNOWN,
    Char,
    Span,
    Text,
    Word,
    aligned,
    joined,
    made,
    plain,
    used_at,
)

Value = Text | list[Word] | dict[str, "Value"]
"""A string or a number, a list of those, or a mapping. An object's attributes are a mapping too."""

_CONVERSIONS = (
    "str",
    "int",
    "float",
    "list",
    "tuple",
    "Path",
    "quote",
    "fspath",
    "abspath",
    "realpath",
    "deepcopy",
)
_SAME_METHODS = ("copy", "strip", "resolve", "absolute", "as_posix")


class Evaluator:
    def __init__(
        self, name: str, text: Text, arguments: list[Word], environment: dict[str, Value]
    ) -> None:
        self.names: dict[str, Value] = {
            "sys.argv": arguments,
            "sys.executable": made("python"),
            "os.environ": environment,
            "environ": environment,
            "__file__": made(name),
        }
        self._name = name
        self._text = text
        self._lines = lines_of(plain(text))
        self._offsets = [0, *itertools.accumulate(map(len, self._lines))]

    def span(self, node: ast.expr | ast.stmt, syntax: str = "value") -> Span:
        start = self._offset(node.lineno, node.col_offset)
        end = self._offset(node.end_lineno or node.lineno, node.end_col_offset or 0)
        return Span(self._name, start, end)._replace(syntax=syntax)  # type: ignore[arg-type]

    def _offset(self, line: int, column: int) -> int:
        """Return the character offset in the file of a line and column from the parser.

        The parser counts columns in bytes, and does not count the byte order mark.
        """
        text = self._lines[line - 1]
        bom = 1 if text.startswith("\ufeff") else 0
        before = text[bom:].encode("utf-8", "replace")[:column].decode("utf-8", "replace")
        return self._offsets[line - 1] + bom + len(before)

    def text(self, node: ast.expr) -> Text:
        value = self.value(node)
        return value if isinstance(value, tuple) else self._unknown(node)

    def words(self, nodes: list[ast.expr]) -> list[Word]:
        found: list[Word] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                spread = self.value(node.value)
                found += spread if isinstance(spread, list) else [Word(self._unknown(node.value))]
            else:
                element = self.span(node, "element")
                found.append(Word(used_at(self.text(node), element), (element,)))
        return found

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(value=str(letters)):
                return aligned(letters, self._inside_quotes(node))
            case ast.Constant():
                return made(str(node.value), self.span(node))
            case ast.JoinedStr():
                return self._formatted(node)
            case ast.List() | ast.Tuple():
                return self.words(node.elts)
            case ast.Dict():
                return self._mapping(node.keys, node.values)
            case ast.Name() | ast.Attribute() if ast.unparse(node) in self.names:
                return self.names[ast.unparse(node)]
            case ast.Attribute():
                return self._entry(self.value(node.value), node.attr, node)
            case ast.Subscript():
                return self._subscript(node)
            case ast.BinOp(op=ast.Mod(), left=ast.Constant(value=str())):
                arguments = node.right.elts if isinstance(node.right, ast.Tuple) else [node.right]
                return self._with_fields(self.text(node.left), r"%()[\d.]*[a-z]", arguments, {})
            case ast.BinOp():
                return self.combined(self.value(node.left), node.op, self.value(node.right), node)
            case ast.IfExp():
                return self.value(node.body) or self.value(node.orelse)
            case ast.ListComp(generators=[loop]):
                return [
                    word
                    for _ in self.each(loop.target, loop.iter)
                    for word in self.words([node.elt])
                ]
            case ast.Call():
                return self._call(node)
        return self._unknown(node)

    def combined(self, left: Value, how: ast.operator, right: Value, node: ast.expr) -> Value:
        """Return the result of a binary operator, or unknown text if it cannot be worked out."""
        if isinstance(left, list) or isinstance(right, list):
            sides = [
                side if isinstance(side, list) else [Word(self._unknown(node))]
                for side in (left, right)
            ]
            return sides[0] + sides[1]
        if isinstance(left, dict) and isinstance(right, dict):
            return left | right
        if isinstance(left, tuple) and isinstance(right, tuple):
            are_numbers = plain(left).isdecimal() and plain(right).isdecimal()
            if are_numbers and isinstance(how, ast.FloorDiv) and int(plain(right)):
                return made(str(int(plain(left)) // int(plain(right))), self.span(node))
            if not are_numbers and isinstance(how, ast.Add | ast.Div):  # strings, or paths
                separator: Text = made("/") if isinstance(how, ast.Div) else ()
                return left + separator + right
        return self._unknown(node)

    def each(self, target: ast.expr, source: ast.expr) -> Iterator[None]:
        """Bind a loop's names to each entry of a mapping, or else to a list's first element."""
        is_items = isinstance(source, ast.Call) and getattr(source.func, "attr", "") == "items"
        mapping = self.value(source.func.value) if is_items else None  # type: ignore[attr-defined]
        if isinstance(mapping, dict) and isinstance(target, ast.Tuple) and len(target.elts) == 2:
            for key, value in list(mapping.items()):
                self.names |= {
                    ast.unparse(target.elts[0]): made(key),
                    ast.unparse(target.elts[1]): value,
                }
                yield None
            return
        elements = self.value(source)
        first = elements[0].text if isinstance(elements, list) and elements else made(UNKNOWN)
        self.names[ast.unparse(target)] = first
        yield None

    def _call(self, node: ast.Call) -> Value:
        name = ast.unparse(node.func).rpartition(".")[2]
        owner = self.value(node.func.value) if isinstance(node.func, ast.Attribute) else None
        first = self.value(node.args[0]) if node.args else None
        if name == "getenv":
            name = "get"
            owner = self.names["os.environ"]
        if name == "get" and isinstance(owner, dict) and isinstance(first, tuple):
            default = self.value(node.args[1]) if len(node.args) > 1 else self._unknown(node)
            return owner.get(plain(first), default)
        if name in ("dict", "vars"):
            keys: list[ast.expr | None] = [
                ast.Constant(k.arg) if k.arg else None for k in node.keywords
            ]
            keywords = self._mapping(keys, [keyword.value for keyword in node.keywords])
            return (first if isinstance(first, dict) else {}) | keywords
        if name in _SAME_METHODS and owner is not None and first is None:
            return owner.copy() if isinstance(owner, dict | list) else owner
        if name in _CONVERSIONS and first is not None:
            return first
        if name == "split":
            whole = first if "shlex" in ast.unparse(node.func) else owner
            if isinstance(whole, tuple):
                return _split(whole)
        if name == "join" and isinstance(first, list):
            return joined(
                first, owner if isinstance(owner, tuple) and plain(owner) != "$" else made(" ")
            )
        if name in ("join", "with_name") and node.args:
            return made(UNKNOWN + "/") + self.text(node.args[-1])
        if name == "format" and isinstance(owner, tuple):
            named = {keyword.arg: keyword.value for keyword in node.keywords}
            return self._with_fields(owner, r"\{(\w*)[^{}]*\}", node.args, named)
        return self._unknown(node)

    def _with_fields(
        self, template: Text, field: str, given: list[ast.expr], named: dict[str | None, ast.expr]
    ) -> Text:
        """Fill in a format string. The pattern `field` captures a field's name or number."""
        fields = list(re.finditer(field, plain(template)))
        for number, found in reversed(list(enumerate(fields))):
            index = int(found[1]) if found[1].isdecimal() else number
            argument = named.get(found[1]) or (given[index] if index < len(given) else None)
            value = used_at(self.text(argument), self.span(argument)) if argument else made(UNKNOWN)
            template = template[: found.start()] + value + template[found.end() :]
        return template

    def _subscript(self, node: ast.Subscript) -> Value:
        owner = self.value(node.value)
        lower = node.slice.lower if isinstance(node.slice, ast.Slice) else node.slice
        key = plain(self.text(lower)) if lower else "0"
        if isinstance(owner, list) and key.isdecimal():
            if isinstance(node.slice, ast.Slice):
                length = sum(not word.is_end for word in owner)
                return owner[int(key) :] if length >= int(key) else []
            return owner[int(key)].text if int(key) < len(owner) else self._unknown(node)
        return self._entry(owner, key, node)

    def _entry(self, owner: Value, key: str, node: ast.expr) -> Value:
        return owner[key] if isinstance(owner, dict) and key in owner else self._unknown(node)

    def _mapping(self, keys: list[ast.expr | None], values: list[ast.expr]) -> dict[str, Value]:
        found: dict[str, Value] = {}
        for key, node in zip(keys, values, strict=True):
            value = self.value(node)
            if key is not None:
                name = str(key.value) if isinstance(key, ast.Constant) else plain(self.text(key))
                found[name] = value
            elif isinstance(value, dict):
                found |= value
        return found

    def _formatted(self, node: ast.JoinedStr) -> Text:
        """Return the text of an f-string.

        Before Python 3.12 its parts have no positions of their own, so they are found by its
        braces.
        """
        raw = self._inside_quotes(node)
        found: Text = ()
        for part in node.values:
            field = re.search(r"(?<!\{)\{(?!\{)(?:[^{}]|\{[^{}]*\})*\}", plain(raw))
            if isinstance(part, ast.FormattedValue) and field:
                braces = raw[field.start()].spans[0]._replace(end=raw[field.end() - 1].spans[0].end)
                # What is written inside the braces can be replaced only with them.
                value = [
                    char._replace(spans=_outside(char, self.span(node)))
                    for char in self.text(part.value)
                ]
                found += used_at(tuple(value), braces)
                raw = raw[field.end() :]
            elif isinstance(part, ast.Constant):
                found += aligned(str(part.value), raw[: field.start() if field else None])
        return found

    def _inside_quotes(self, node: ast.expr) -> Text:
        span = self.span(node)
        raw = self._text[span.start : span.end]
        opening = re.match(r"\w{0,2}(\"\"\"|'''|\"|')", plain(raw))
        return raw[opening.end() :] if opening else ()

    def _unknown(self, node: ast.expr) -> Text:
        return made(UNKNOWN, self.span(node))


def _outside(char: Char, whole: Span) -> tuple[Span, ...]:
    """Return the character's spans that do not start inside `whole`."""
    return tuple(
        span
        for span in char.spans
        if span.file != whole.file or not whole.start <= span.start < whole.end
    )


def _split(text: Text) -> list[Word]:
    pieces = (text[found.start() : found.end()] for found in re.finditer(r"\S+", plain(text)))
    return [Word(piece, piece[-1].spans[::-1]) for piece in pieces]
