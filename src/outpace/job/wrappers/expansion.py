"""Expands the words of a shell script as bash would, as far as that needs nothing to be run."""

import operator
from dataclasses import dataclass, field, replace

from tree_sitter import Node

from outpace.job import bash_syntax
from outpace.job.wrappers.traced import (
    UNKNOWN,
    Char,
    Text,
    Word,
    joined,
    made,
    plain,
    span_of,
    used_at,
)

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
_BREAK = ""
"""The letter of unquoted white space, which ends a word."""

_Parts = list[Char | Word]


@dataclass
class Scope:
    """The variables and positional arguments that a script has at some point."""

    variables: dict[str, list[Word]]
    """The words of each variable. A variable that is not an array has one."""
    arguments: list[Word] = field(default_factory=list)
    first_is_rest: bool = False
    """Whether `$1` stands for all the remaining arguments, as in a loop over them."""

    def argument(self, number: int) -> list[Word]:
        """Return the words that `$number` expands to."""
        if number == 1 and self.first_is_rest:
            return self.arguments
        self.reach(number)
        return [word for word in self.arguments if not word.is_end][number - 1 : number]

    def reach(self, count: int) -> list[Word]:
        """Return the arguments after the first `count`.

        If there are fewer than `count`, the end markers are dropped: a word that was added to the
        call would fill one of the missing arguments.
        """
        indexes = [index for index, word in enumerate(self.arguments) if not word.is_end]
        if count > len(indexes):
            self.arguments = [self.arguments[index] for index in indexes]
            return []
        return self.arguments[indexes[count - 1] + 1 :] if count else self.arguments


class Script:
    """A parsed shell script, whose nodes expand to text that keeps its locations."""

    def __init__(self, text: Text) -> None:
        self._text = text
        self.root = bash_syntax.parse(
            "x" if char.letter == UNKNOWN else char.letter for char in text
        )

    def raw(self, node: Node) -> Text:
        return self._text[node.start_byte : node.end_byte]

    def spelling(self, node: Node | None) -> str:
        return plain(self.raw(node)) if node else ""

    def words(self, node: Node, scope: Scope) -> list[Word]:
        """Return the words that a node expands to."""
        found: list[Word] = []
        letters: list[Char] = []
        for part in self._parts(node, scope, quoted=False):
            if isinstance(part, Char) and part.letter != _BREAK:
                letters.append(part)
                continue
            if letters:
                spaces = part.spans[:1] if isinstance(part, Char) else ()
                found.append(
                    Word(tuple(letters), tuple(span._replace(end=span.start) for span in spaces))
                )
                letters = []
            if isinstance(part, Word):
                found.append(part)
        is_quoted = node.type in ("string", "raw_string")
        if letters or (not found and is_quoted and "@" not in self.spelling(node)):
            found.append(self.ended(Word(tuple(letters)), node))
        return found

    def ended(self, word: Word, node: Node) -> Word:
        """Return `word` marked so that further words may be written after `node`."""
        return replace(word, ends=self._text[node.end_byte - 1].spans[::-1])

    def value(self, node: Node | None, scope: Scope) -> Text:
        """Return what an assignment gets, which is not split into words."""
        return _as_text(self._parts(node, scope, quoted=True)) if node else ()

    def _parts(self, node: Node, scope: Scope, quoted: bool) -> _Parts:
        if node.type == "raw_string":
            return [*self.raw(node)[1:-1]]
        if node.type == "string":
            return self._string(node, scope)
        if node.type in ("concatenation", "command_name"):
            return [part for child in node.children for part in self._parts(child, scope, quoted)]
        if node.type in ("simple_expansion", "expansion"):
            parts = self._variable(node, scope, node)
            return parts if quoted else _split(parts)
        if node.type == "arithmetic_expansion":
            number = self._number(node, scope)
            return [*made(UNKNOWN if number is None else str(number), span_of(self.raw(node)))]
        if node.type.endswith("substitution") or node.type == "ansi_c_string":
            return self._unknown(node)
        return _unescaped(self.raw(node), None)

    def _string(self, node: Node, scope: Scope) -> _Parts:
        inner = [child for child in node.named_children if child.type != "string_content"]
        position = node.start_byte + 1
        found = []
        for child in inner:
            # The parser counts leading white space as a part of an expansion.
            spelling = self.spelling(child)
            start = child.start_byte + len(spelling) - len(spelling.lstrip())
            found += _unescaped(self._text[position:start], '"\\$`')
            is_whole = (start, child.end_byte) == (node.start_byte + 1, node.end_byte - 1)
            if child.type in ("simple_expansion", "expansion"):
                found += self._variable(child, scope, node if is_whole else child)
            else:
                found += self._parts(child, scope, quoted=True)
            position = child.end_byte
        return found + _unescaped(self._text[position : node.end_byte - 1], '"\\$`')

    def _variable(self, node: Node, scope: Scope, use: Node) -> _Parts:
        subject, *rest = node.named_children or [node]
        name, _, index = self.spelling(subject).rstrip("]").partition("[")
        how = self.spelling(node.child_by_field_name("operator"))
        if name in ("@", "*") and how in ("", ":"):
            first = self.spelling(rest[0]) if rest else "1"
            return [*scope.reach(max(int(first) - 1, 0))] if first.isdigit() else self._unknown(use)
        words = (
            scope.argument(int(name))
            if name.isdigit() and name != "0"
            else scope.variables.get(name)
        )
        if (
            words is not None
            and not how
            and (index in ("@", "*") or (name == "1" and scope.first_is_rest))
        ):
            return [*words]
        value = None if words is None or index not in ("", "@", "*") else joined(words)
        other = tuple(char for child in rest for char in self.value(child, scope))
        if how in (":-", "-", ":=", "="):
            value = value or other
            if how.endswith("="):
                scope.variables[name] = [Word(value)]
        elif how in (":+", "+"):
            value = other if value else ()
        elif how == "#" and value and plain(other).endswith("="):  # the value of `--flag=value`
            value = value[plain(value).find("=") + 1 :]
        elif how not in ("", ":?", "?"):
            value = None
        return (
            self._unknown(use) if value is None else [*used_at(value, span_of(self._trimmed(use)))]
        )

    def _number(self, node: Node, scope: Scope) -> int | None:
        """Return the value of an arithmetic expression, or None if it cannot be worked out."""
        if node.type == "binary_expression":
            left, right = (
                self._number(side, scope) for side in (node.children[0], node.children[-1])
            )
            operation = _OPERATORS.get(self.spelling(node.child_by_field_name("operator")))
            if operation is None or left is None or right is None:
                return None
            return (
                None
                if operation is operator.floordiv and not right
                else int(operation(left, right))
            )
        if (
            node.type in ("arithmetic_expansion", "parenthesized_expression")
            and node.named_children
        ):
            return self._number(node.named_children[0], scope)
        if node.type == "variable_name":
            digits = plain(joined(scope.variables.get(self.spelling(node), [])))
        else:
            digits = plain(self.value(node, scope))
        return int(digits) if digits.isdecimal() and len(digits) < 19 else None

    def _unknown(self, node: Node) -> _Parts:
        return [*made(UNKNOWN, span_of(self._trimmed(node)))]

    def _trimmed(self, node: Node) -> Text:
        return self.raw(node)[-len(self.spelling(node).lstrip()) :]


def _split(parts: _Parts) -> _Parts:
    return [
        p._replace(letter=_BREAK) if isinstance(p, Char) and p.letter.isspace() else p
        for p in parts
    ]


def _as_text(parts: _Parts) -> Text:
    found: list[Char] = []
    for before, part in zip([None, *parts], parts, strict=False):
        if isinstance(part, Char):
            found.append(part)
        elif not part.is_end:
            if isinstance(before, Word):
                found += made(" ")
            found += part.text
    return tuple(found)


def _unescaped(text: Text, escapable: str | None) -> _Parts:
    """Drop escaped line ends, and the backslash before each character of `escapable`.

    With None, any character can be escaped.
    """
    found: _Parts = []
    characters = iter(text)
    for char in characters:
        following = next(characters, None) if char.letter == "\\" else None
        if following is None:
            found.append(char)
        elif following.letter != "\n":
            is_escape = escapable is None or following.letter in escapable
            found += [following] if is_escape else [char, following]
    return found
