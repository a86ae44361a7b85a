"""Changes a setting where a wrapper sets it.

Each possible edit is followed through the wrappers again, and is taken only if the job would get
the value from it and no other number would change.
"""

import itertools
import json
import re
import shlex
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from outpace.job import flags, shell
from outpace.job.command import Command
from outpace.job.patch import Texts
from outpace.job.spec import Setting, Value
from outpace.job.wrappers import routes
from outpace.job.wrappers.traced import COMMAND, Call, Sources, Span, Text, Word, plain, span_of


class NotDeliverable(ValueError):
    """No edit would bring the value to the job."""


@dataclass(frozen=True)
class Delivery:
    project: Path
    route: routes.Route
    is_locked: Callable[[str], bool]
    changing: Collection[str]
    """The flags of all the settings that change together."""

    def call(self, texts: Texts, expected: Value | None = None) -> Call:
        """Return the job's call as the wrappers would make it with these texts."""
        sources = Sources(self.project, texts, None if expected is None else str(expected))
        return self.route.among(routes.ends(sources))

    def with_variable(self, texts: Texts, setting: Setting, value: Value) -> Texts:
        """Return the texts, the command among them, with a variable changed."""
        name = str(setting.env)
        prefixed = _replaced(self.project, texts, Span(f"${name}", 0, 0), value)
        if name not in self.call(texts, setting.current).variables:
            texts = prefixed
        found = self.call(texts, setting.current).variables.get(name)
        if found is None:
            raise NotDeliverable(
                f"{' or '.join(self.call(texts).files)} takes {name} out of the environment"
            )
        options = [
            _replaced(self.project, texts, span, value)
            for span in self._editable_spans(found, setting)
        ]
        for option in [*options, prefixed]:
            if plain(self.call(option, value).variables.get(name, ())) == str(value):
                return option
        raise NotDeliverable(f"{name} is set in a way that cannot be changed")

    def with_flag(self, texts: Texts, setting: Setting, value: Value) -> Texts:
        """Return the texts, the command among them, with a flag changed, added or removed."""
        for flag in flags.unwanted(setting, value):
            texts = self._without(texts, flag, setting)
        call = self.call(texts, setting.current)
        words = call.plain
        flag = str(setting.flag)
        if setting.style != "switch" and value != setting.absent:
            if flags.is_set(words, setting, value, setting.launcher) and value != setting.current:
                # The value is right already, since a script derives it from another setting.
                return self._with_words(texts, setting, value, setting.adds)
            if changed := self._with_value(texts, call, setting, value):
                return self._with_words(changed, setting, value, setting.adds)
        # A flag that seems to be there, but not with the value that the job has, is in a branch
        # that is not taken.
        hidden: list[int] = []
        if setting.current not in (None, value):
            spelling = (setting.opposite or flag) if value is False else flag
            hidden = flags.find(words, spelling, setting.launcher)
        visible = ["-" if index in hidden else word for index, word in enumerate(words)]
        edit = flags.edit(visible, setting, value)
        if edit.replaced:
            raise NotDeliverable(
                f"{flag} is set in {self._where(call)} in a way that cannot be changed"
            )
        return self._with_words(texts, setting, value, edit.added)

    def _with_value(self, texts: Texts, call: Call, setting: Setting, value: Value) -> Texts | None:
        """Return the texts with the value of an existing flag changed, or None if that fails."""
        edit = flags.edit(call.plain, setting.model_copy(update={"drops": []}), value)
        values = [
            _value_in(call.given[index], new or "", str(value))
            for index, new in sorted(edit.replaced.items())
        ]
        if not values:
            return None
        written = plain(values[-1]).lower()
        if not values[-1]:  # a boolean that is given bare
            last = call.given[max(edit.replaced)]
            options = [_inserted(self.project, texts, span, [str(value)]) for span in last.ends]
        elif setting.current is None or written in ("$", str(setting.current).lower()):
            options = [
                _replaced(self.project, texts, span, value)
                for span in self._editable_spans(values[-1], setting)
            ]
        else:
            return None
        return self._first_that_arrives(texts, options, setting, value)

    def _with_words(self, texts: Texts, setting: Setting, value: Value, added: list[str]) -> Texts:
        """Return the texts with the words `added` inserted so that the job gets them."""
        if not added:
            return texts
        call = self.call(texts, value)
        after = call.given[flags.edit(call.plain, setting, value).after]
        position = next(index for index, word in enumerate(call.words) if word is after)
        # Words that are added to an outer call may arrive anywhere after the script. That is fine
        # unless they have to come exactly here.
        is_last = after is call.given[-1] and not setting.launcher
        entry = call.words.index(call.given[shell.entry_index(call.plain)])
        ends = [word for word in call.words[entry if is_last else position :] if word.is_end]
        words = [*ends, after] if is_last else [after, *ends]
        if is_last and added[0].startswith("--"):
            # Where the line ends in an expression, fall back to adding before another flag.
            pairs = itertools.pairwise(call.given[shell.entry_index(call.plain) :])
            words += [word for word, following in pairs if following.plain.startswith("--")][::-1]
        spans = sorted(
            (span for word in words for span in word.ends), key=lambda span: span.file != COMMAND
        )
        options = (
            _inserted(self.project, texts, span, added) for span in self._allowed(spans, setting)
        )
        for option in options:
            found = self.call(option, value).plain
            has_all_words = len(found) == len(call.plain) + len(added)
            if has_all_words and flags.is_set(found, setting, value, setting.launcher):
                return option
        raise NotDeliverable(f"no flag can be added to the job's line in {self._where(call)}")

    def _without(self, texts: Texts, flag: str, setting: Setting) -> Texts:
        """Return the texts with every use of `flag` that reaches the job removed."""
        valued = setting.style != "switch" or flag in setting.drops
        while indexes := flags.find((call := self.call(texts)).plain, flag, setting.launcher):
            last = indexes[-1]
            count = 2 if valued and flags.has_a_value_next(call.plain, last) else 1
            words = call.given[last : last + count]
            shorter = _removed(self.project, texts, words, valued)
            locked = [name for name in shorter if name != COMMAND and self.is_locked(name)]
            before = len(call.given)
            if locked or not before - len(words) <= len(self.call(shorter).given) < before:
                raise NotDeliverable(f"{flag} cannot be taken out of {self._where(call)}")
            texts = shorter
        return texts

    def _first_that_arrives(
        self, texts: Texts, options: Iterable[Texts], setting: Setting, value: Value
    ) -> Texts | None:
        """Return the first option that gives the job the value and changes no other number."""
        others = self._other_numbers(self.call(texts, value).plain)
        for option in options:
            words = self.call(option, value).plain
            if (
                flags.is_set(words, setting, value, setting.launcher)
                and self._other_numbers(words) == others
            ):
                return option
        return None

    def _other_numbers(self, words: list[str]) -> list[str]:
        """Return the numbers and booleans, each with its flag, that are not meant to change.

        One variable may feed two flags, such as the batch sizes for training and for evaluation.
        """
        parts = [part for word in words for part in word.split("=", 1)]
        changing = {flag.replace("_", "-") for flag in self.changing}
        pairs = zip(["", *parts], parts, strict=False)
        return [
            f"{flag} {word}"
            for flag, word in pairs
            if re.fullmatch(r"[\d.e-]+|true|false", word, re.I)
            and flag.replace("_", "-") not in changing
        ]

    def _editable_spans(self, value: Text, setting: Setting) -> list[Span]:
        """Return where the value is written, and then each use of a variable that passes it on."""
        uses = [
            span
            for span in (value[0].spans if value else ())
            if all(span in char.spans for char in value)
        ]
        return self._allowed(list(dict.fromkeys([*filter(None, [span_of(value)]), *uses])), setting)

    def _allowed(self, spans: list[Span], setting: Setting) -> list[Span]:
        """Return the spans outside locked files, with those in the setting's own file first."""
        free = [span for span in spans if span.file == COMMAND or not self.is_locked(span.file)]
        return sorted(free, key=lambda span: setting.file is not None and span.file != setting.file)

    def _where(self, call: Call) -> str:
        name = call.site.file
        if name == COMMAND:
            return "the command"
        return f"{name}, which is locked," if self.is_locked(name) else name


def _value_in(word: Word, new: str, value: str) -> Text:
    """Return the part of a word that is the value, given the word that is to replace it."""
    return word.text[len(new) - len(value) :]


def _spliced(project: Path, texts: Texts, span: Span, new: str) -> Texts:
    text = Sources(project, texts).text(span.file)
    return texts | {span.file: text[: span.start] + new + text[span.end :]}


def _replaced(project: Path, texts: Texts, span: Span, value: Value) -> Texts:
    if span.file.startswith("$"):
        command = Command.from_text(texts[COMMAND])
        environment = command.environment | {span.file[1:]: str(value)}
        return texts | {COMMAND: Command(words=command.words, environment=environment).text()}
    if span.syntax == "text":
        return _spliced(project, texts, span, shlex.quote(str(value)))
    is_number = span.syntax == "value" and not isinstance(value, str)
    return _spliced(project, texts, span, repr(value) if is_number else json.dumps(str(value)))


def _inserted(project: Path, texts: Texts, after: Span, words: list[str]) -> Texts:
    if after.file.startswith("$") or after.syntax in ("value", "statement"):
        return texts
    new = (
        f" {shlex.quote(word)}" if after.syntax == "text" else f", {json.dumps(word)}"
        for word in words
    )
    return _spliced(project, texts, after._replace(start=after.end), "".join(new))


def _removed(project: Path, texts: Texts, words: list[Word], valued: bool) -> Texts:
    """Take out a flag, and its value if `words` has that too."""
    origin = span_of(words[0].text[: len(words[0].plain.partition("=")[0])])
    spans = [
        span for word in words for span in word.ends[:1] if span.syntax in ("element", "statement")
    ]
    if len(spans) == len(words):
        for span in sorted(spans, reverse=True):
            removed, new = _removal(Sources(project, texts).text(span.file), span)
            texts = _spliced(project, texts, removed, new)
        return texts
    if origin is None or origin.file.startswith("$"):
        return texts
    text = Sources(project, texts).text(origin.file)
    flag = text[origin.start : origin.end]
    return texts | {origin.file: shell.without_flag(text, flag, valued, origin.start)}


def _removal(text: str, span: Span) -> tuple[Span, str]:
    """Return the span and the new text that remove a statement, or a list element and its comma."""
    if span.syntax == "statement":
        return span, "pass"
    if comma := re.search(r",\s*\Z", text[: span.start]):
        return span._replace(start=comma.start()), ""
    comma = re.match(r"(\s*,[ \t]*)?", text[span.end :])
    return span._replace(end=span.end + (comma.end() if comma else 0)), ""
