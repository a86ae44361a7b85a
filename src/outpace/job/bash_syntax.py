"""Parses a shell script with tree-sitter, and corrects for where its grammar differs from bash."""

import re
from collections.abc import Iterable, Iterator

import tree_sitter
import tree_sitter_bash
from tree_sitter import Node

_BASH = tree_sitter.Language(tree_sitter_bash.language())


def parse(letters: Iterable[str]) -> Node:
    """Return the script's root node. Its byte offsets are the indexes of the letters."""
    source = "".join(letter if letter.isascii() else "x" for letter in letters)
    # A comment between arguments is written in backticks, and the grammar does not see its end.
    source = re.sub(r"`#[^`\n]*`", lambda found: " " * len(found[0]), source)
    source = source.replace("\\\r\n", " \\\n").replace("\r", " ")
    return tree_sitter.Parser(_BASH).parse(source.encode()).root_node


def descendants(root: Node) -> Iterator[Node]:
    """Yield the named nodes in the order of the text, outer ones first."""
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        pending += reversed(node.named_children)


def words_of(command: Node) -> list[Node]:
    """Return a command's name and arguments, without its variables and redirections."""
    words = [*command.children_by_field_name("name"), *command.children_by_field_name("argument")]
    # In `> log --a 1`, the grammar takes all three words for the destination.
    holder = command
    while (
        holder.parent
        and holder.parent.type in ("list", "pipeline")
        and not holder.next_named_sibling
    ):
        holder = holder.parent
    if holder.parent and holder.parent.type == "redirected_statement":
        holder = holder.parent
    redirects = [child for child in holder.named_children if child.type == "file_redirect"]
    return words + [
        word
        for redirect in redirects
        for word in redirect.children_by_field_name("destination")[1:]
    ]
