"""Expands the words of a shell script as bash would, as far as that needs nothing to be run."""

import operator
import re
from dataclasses import dataclass, field, replace

import tree_sitter
import tree_sitter_bash
from tree_sitter import Node

from outpace.job.wrappers.traced import UNKNOWN, Char, Text, Word, joined, made, plain, span_of, used_at

_BASH = tree_sitter.Language(tree_sitter_bash.language())
_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
_BREAK = ""
"""The letter of unquoted white space, which ends a word."""

_Parts = list[Char | Word]


@dataclass
class Scope:
    variables: dict[str, list[Word]]
    """A variable that is no array is one word."""
    arguments: list[Word] = field(default_factory=list)
    first_is_rest: bool = False
    """In a loop over the arguments, `$1` is each of those that are left."""

    def argument(self, number: int) -> list[Word]:
        if number == 1 and self.first_is_rest:
            return self.arguments
        self.reach(number)
        return [word for word in self.arguments if not word.is_end][number - 1 : number]

    def reach(self, count: int) -> list[Word]:
        """Return the arguments after the first `count`. A word that was added would fill a missing one of those."""
        indexes = [index for index, word in enumerate(self.arguments) if not word.is_end]
        if count > len(indexes):
            self.arguments = [self.arguments[index] for index in indexes]
            return []
        return self.arguments[indexes[count - 1] + 1 :] if count else self.arguments


class Script:
    def __init__(self, text: Text) -> None:
        self._text = text
        # One byte for each character, so that the parser's offsets are the text's.
        letters = (c.letter if c.letter.isascii() and c.letter != UNKNOWN else "x" for c in text)
        # The parser does not see the end of a comment in backticks, which is how one goes between arguments.
        source = re.sub(r"`#[^`\n]*`|\r", lambda found: " " * len(found[0]), "".join(letters))
        self.root = tree_sitter.Parser(_BASH).parse(source.encode()).root_node

    def raw(self, node: Node) -> Text:
        return self._text[node.start_byte : node.end_byte]

    def spelling(self, node: Node | None) -> str:
        return plain(self.raw(node)) if node else ""

    def words(self, node: Node, scope: Scope) -> list[Word]:
        found: list[Word] = []
        letters: list[Char] = []
        for part in self._parts(node, scope, quoted=False):
            if isinstance(part, Char) and part.letter != _BREAK:
                letters.append(part)
                continue
            if letters:
                spaces = part.spans[:1] if isinstance(part, Char) else ()
                found.append(Word(tuple(letters), tuple(span._replace(end=span.start) for span in spaces)))
                letters = []
            if isinstance(part, Word):
                found.append(part)
        if letters or (not found and node.type in ("string", "raw_string") and "@" not in self.spelling(node)):
            found.append(self.ended(Word(tuple(letters)), node))
        return found

    def ended(self, word: Word, node: Node) -> Word:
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
        position, found = node.start_byte + 1, []
        for child in inner:
            # The parser counts leading white space as a part of an expansion.
            start = child.start_byte + len(self.spelling(child)) - len(self.spelling(child).lstrip())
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
        words = scope.argument(int(name)) if name.isdigit() and name != "0" else scope.variables.get(name)
        if words is not None and not how and (index in ("@", "*") or (name == "1" and scope.first_is_rest)):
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
        return self._unknown(use) if value is None else [*used_at(value, span_of(self._trimmed(use)))]

    def _number(self, node: Node, scope: Scope) -> int | None:
        if node.type == "binary_expression":
            left, right = (self._number(side, scope) for side in (node.children[0], node.children[-1]))
            operation = _OPERATORS.get(self.spelling(node.child_by_field_name("operator")))
            return int(operation(left, right)) if operation and left is not None and right else None
        if node.type in ("arithmetic_expansion", "parenthesized_expression") and node.named_children:
            return self._number(node.named_children[0], scope)
        named = node.type == "variable_name"
        digits = plain(joined(scope.variables.get(self.spelling(node), [])) if named else self.value(node, scope))
        return int(digits) if digits.isdecimal() and len(digits) < 19 else None

    def _unknown(self, node: Node) -> _Parts:
        return [*made(UNKNOWN, span_of(self._trimmed(node)))]

    def _trimmed(self, node: Node) -> Text:
        return self.raw(node)[-len(self.spelling(node).lstrip()) :]


def _split(parts: _Parts) -> _Parts:
    return [p._replace(letter=_BREAK) if isinstance(p, Char) and p.letter.isspace() else p for p in parts]


def _as_text(parts: _Parts) -> Text:
    found: list[Char] = []
    for before, part in zip([None, *parts], parts, strict=False):
        if isinstance(part, Char):
            found.append(part)
        elif not part.is_end:
            found += [*made(" " * isinstance(before, Word)), *part.text]
    return tuple(found)


def _unescaped(text: Text, escapable: str | None) -> _Parts:
    """Drop the backslashes that come before a line's end, or before one of `escapable`. None stands for any."""
    found: _Parts = []
    characters = iter(text)
    for char in characters:
        following = next(characters, None) if char.letter == "\\" else None
        if following is None:
            found.append(char)
        elif following.letter != "\n":
            found += [following] if escapable is None or following.letter in escapable else [char, following]
    return found
