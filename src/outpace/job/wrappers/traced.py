"""Text that records where each of its characters is written, and calls made of such text."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NamedTuple

from outpace.job.project_files import project_file, read_text

COMMAND = ""
"""Stands for the user's command among the names of files."""
UNKNOWN = "\0"
"""Stands for text that cannot be known without running something. `plain` shows it as `$`."""


class Span(NamedTuple):
    file: str
    """A project file, COMMAND, or `$NAME` for a variable of the user's own environment."""
    start: int
    end: int
    syntax: Literal["text", "value", "element", "statement"] = "text"
    """Its kind: plain text, a Python value, a list element, or a statement that appends one."""


class Char(NamedTuple):
    letter: str
    spans: tuple[Span, ...] = ()
    """Where it is written, and then each use of a variable that brought it here."""


Text = tuple[Char, ...]
_SPACE = (Char(" "),)


@dataclass(frozen=True)
class Word:
    text: Text
    ends: tuple[Span, ...] = ()
    """Spans after which a further word may be written, likeliest first."""
    is_end: bool = False
    """Whether it is only a marker for whatever would be added at the end of some call."""

    @property
    def plain(self) -> str:
        return plain(self.text)


@dataclass(frozen=True)
class Call:
    """One program that is started."""

    words: tuple[Word, ...]
    variables: Mapping[str, Text]
    """Its environment."""
    folders: tuple[Path, ...]
    """Where its relative paths may begin, likeliest first."""
    site: Span = field(default=Span(COMMAND, 0, 0))
    files: tuple[str, ...] = ()
    """The wrappers that lead to it."""
    options: frozenset[str] = frozenset()
    """The flags that those wrappers read themselves."""
    launchers: tuple[str, ...] = ()
    """The names of the launchers that stood before its words."""

    @property
    def given(self) -> list[Word]:
        """Its words, without the end markers."""
        return [word for word in self.words if not word.is_end]

    @property
    def plain(self) -> list[str]:
        return [word.plain for word in self.given]

    def inside(self, file: str) -> "Call":
        """Return the call with `file` added to the wrappers that lead to it."""
        return replace(self, files=(*self.files, file))


@dataclass(frozen=True)
class Sources:
    """The project's files as a variant has them."""

    project: Path
    changed: Mapping[str, str]
    expected: str | None = None
    """The value that is looked for.

    Conditions are not evaluated, so the branch that gives this value is the one taken.
    """

    def text(self, name: str) -> str:
        return self.changed[name] if name in self.changed else read_text(self.project / name)

    def traced(self, name: str) -> Text:
        """Return a file's text, with the location of each character."""
        return tuple(
            Char(letter, (Span(name, i, i + 1),)) for i, letter in enumerate(self.text(name))
        )

    def find(self, path: str, folders: Iterable[Path]) -> str | None:
        """Return the name of the project's file at `path`, tried in each of `folders`.

        An unknown beginning, as in `$HERE/run.sh`, may be any of those folders.
        """
        known = path.rpartition("$")[2].lstrip("/") if "$" in path else path
        return next(
            filter(None, (project_file(self.project, str(folder / known)) for folder in folders)),
            None,
        )

    def keeps(self, old: Text | None) -> bool:
        """Return whether `old` is the expected value, which a conditional assignment keeps."""
        return (
            old is not None
            and self.expected is not None
            and plain(old).lower() == self.expected.lower()
        )


def plain(text: Text) -> str:
    """Return the text as a string, with `$` for each unknown part."""
    return "".join(char.letter for char in text).replace(UNKNOWN, "$")


def made(letters: str, span: Span | None = None) -> Text:
    """Return text that can be replaced only as a whole, at `span`."""
    return tuple(Char(letter, (span,) if span else ()) for letter in letters)


def used_at(text: Text, span: Span | None) -> Text:
    """Return the text with `span` recorded as a further use of each character."""
    return tuple(Char(char.letter, (*char.spans, span)) for char in text) if span else text


def span_of(text: Text) -> Span | None:
    """Return the one span in which all of `text` is written, or None."""
    origins = [char.spans[0] for char in text if char.spans]
    if (
        not origins
        or any(span.file != origins[0].file for span in origins)
        or origins != sorted(origins)
    ):
        return None
    return origins[0]._replace(end=origins[-1].end)


def aligned(value: str, raw: Text) -> Text:
    """Return a string's value with each character's location in its literal, `raw`.

    The literal may hold escapes.
    """
    letters = "".join(char.letter for char in raw)
    position = 0
    found = []
    for letter in value:
        index = letters.find(letter, position)
        if index < 0 or (letter in "\n\t" and index > position):
            found.append(Char(letter))
        else:
            found.append(raw[index])
            position = index + 1
    return tuple(found)


def joined(words: Iterable[Word], between: Text = _SPACE) -> Text:
    texts = [word.text for word in words if not word.is_end]
    found: list[Char] = []
    for number, text in enumerate(texts):
        if number:
            found += between
        found += text
    return tuple(found)


def assignment(word: Word) -> tuple[str, Text]:
    """Split a word `NAME=value` into its name and its value."""
    name = word.plain.partition("=")[0]
    return name, word.text[len(name) + 1 :]


def own_environment() -> dict[str, Text]:
    return {
        name: made(value, Span(f"${name}", 0, 0))
        for name, value in os.environ.items()
        if len(value) < 1000
    }
