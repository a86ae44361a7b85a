"""Changes a setting at the place where a wrapper sets it.

Each possible edit is followed through the wrappers again, and is taken only if the job would get the value
from it and no other number would change.
"""

import itertools
import json
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from outpace.job import flags, shell
from outpace.job.command import Command
from outpace.job.patch import Texts
from outpace.job.spec import Setting, Value
from outpace.job.wrappers import routes
from outpace.job.wrappers.traced import COMMAND, Call, Sources, Span, Text, Word, plain, span_of


class NoPlace(ValueError):
    """No edit would bring the value to the job."""


@dataclass(frozen=True)
class Delivery:
    project: Path
    route: routes.Route
    is_locked: Callable[[str], bool]
    changing: Collection[str]
    """The flags of all the settings that change together."""

    def call(self, texts: Texts, expected: Value | None = None) -> Call:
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
            raise NoPlace(f"{' or '.join(self.call(texts).files)} takes {name} out of the environment")
        options = [_replaced(self.project, texts, span, value) for span in self._places(found, setting)]
        for option in [*options, prefixed]:
            if plain(self.call(option, value).variables.get(name, ())) == str(value):
                return option
        raise NoPlace(f"{name} is set in a way that cannot be changed")

    def with_flag(self, texts: Texts, setting: Setting, value: Value) -> Texts:
        """Return the texts, the command among them, with a flag changed, added or removed."""
        for flag in flags.unwanted(setting, value):
            texts = self._without(texts, flag, setting)
        call = self.call(texts, setting.current)
        words, flag = call.plain, str(setting.flag)
        if setting.style != "switch" and value != setting.absent:
            if flags.is_set(words, setting, value, setting.launcher) and value != setting.current:
                return self._with_words(texts, setting, value, setting.adds)  # a script derives it from another
            if changed := self._with_value(texts, call, setting, value):
                return self._with_words(changed, setting, value, setting.adds)
        # A flag that seems to be there, but not with the value that the job has, is in a branch that is not taken.
        stay = setting.current in (None, value)
        hidden = (
            [] if stay else flags.find(words, (setting.opposite or flag) if value is False else flag, setting.launcher)
        )
        edit = flags.edit(["-" if index in hidden else word for index, word in enumerate(words)], setting, value)
        if edit.replaced:
            raise NoPlace(f"{flag} is set in {self._where(call)} in a way that cannot be changed")
        return self._with_words(texts, setting, value, edit.added)

    def _with_value(self, texts: Texts, call: Call, setting: Setting, value: Value) -> Texts | None:
        edit = flags.edit(call.plain, setting.model_copy(update={"drops": []}), value)
        values = [_value_in(call.given[index], new or "", str(value)) for index, new in sorted(edit.replaced.items())]
        if not values:
            return None
        if not values[-1]:  # a boolean that is given bare
            last = call.given[max(edit.replaced)]
            options = [_inserted(self.project, texts, span, [str(value)]) for span in last.ends]
        elif setting.current is None or plain(values[-1]).lower() in ("$", str(setting.current).lower()):
            options = [_replaced(self.project, texts, span, value) for span in self._places(values[-1], setting)]
        else:
            return None
        return self._first_that_arrives(texts, options, setting, value)

    def _with_words(self, texts: Texts, setting: Setting, value: Value, added: list[str]) -> Texts:
        if not added:
            return texts
        call = self.call(texts, value)
        after = call.given[flags.edit(call.plain, setting, value).after]
        position = next(index for index, word in enumerate(call.words) if word is after)
        # What is added to an outer call may come anywhere after the script, unless it has to come just here.
        is_last = after is call.given[-1] and not setting.launcher
        entry = call.words.index(call.given[shell.entry_index(call.plain)])
        ends = [word for word in call.words[entry if is_last else position :] if word.is_end]
        words = [*ends, after] if is_last else [after, *ends]
        if is_last and added[0].startswith("--"):  # else before another flag, where the line ends in an expression
            pairs = itertools.pairwise(call.given[shell.entry_index(call.plain) :])
            words += [word for word, following in pairs if following.plain.startswith("--")][::-1]
        spans = sorted((span for word in words for span in word.ends), key=lambda span: span.file != COMMAND)
        options = (_inserted(self.project, texts, span, added) for span in self._allowed(spans, setting))
        for option in options:
            found = self.call(option, value).plain
            if len(found) == len(call.plain) + len(added) and flags.is_set(found, setting, value, setting.launcher):
                return option
        raise NoPlace(f"no flag can be added to the job's line in {self._where(call)}")

    def _without(self, texts: Texts, flag: str, setting: Setting) -> Texts:
        valued = setting.style != "switch" or flag in setting.drops
        while indexes := flags.find((call := self.call(texts)).plain, flag, setting.launcher):
            words = call.given[
                indexes[-1] : indexes[-1] + 1 + (valued and flags.has_a_value_next(call.plain, indexes[-1]))
            ]
            shorter = _removed(self.project, texts, words, valued)
            locked = [name for name in shorter if name != COMMAND and self.is_locked(name)]
            if locked or not len(call.given) - len(words) <= len(self.call(shorter).given) < len(call.given):
                raise NoPlace(f"{flag} cannot be taken out of {self._where(call)}")
            texts = shorter
        return texts

    def _first_that_arrives(
        self, texts: Texts, options: Iterable[Texts], setting: Setting, value: Value
    ) -> Texts | None:
        others = self._other_numbers(self.call(texts, value).plain)
        for option in options:
            words = self.call(option, value).plain
            if flags.is_set(words, setting, value, setting.launcher) and self._other_numbers(words) == others:
                return option
        return None

    def _other_numbers(self, words: list[str]) -> list[str]:
        """One variable may feed two flags, as the batch sizes for training and for evaluation."""
        parts = [part for word in words for part in word.split("=", 1)]
        changing = {flag.replace("_", "-") for flag in self.changing}
        pairs = zip(["", *parts], parts, strict=False)
        return [
            f"{flag} {word}"
            for flag, word in pairs
            if re.fullmatch(r"[\d.e-]+|true|false", word, re.I) and flag.replace("_", "-") not in changing
        ]

    def _places(self, value: Text, setting: Setting) -> list[Span]:
        """Return where the value is written, and then each use of a variable that passes it on."""
        uses = [span for span in (value[0].spans if value else ()) if all(span in char.spans for char in value)]
        return self._allowed(list(dict.fromkeys([*filter(None, [span_of(value)]), *uses])), setting)

    def _allowed(self, spans: list[Span], setting: Setting) -> list[Span]:
        free = [span for span in spans if span.file == COMMAND or not self.is_locked(span.file)]
        return sorted(free, key=lambda span: setting.file is not None and span.file != setting.file)

    def _where(self, call: Call) -> str:
        name = call.site.file
        return "the command" if name == COMMAND else name + ", which is locked," * self.is_locked(name)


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
    new = (f" {shlex.quote(word)}" if after.syntax == "text" else f", {json.dumps(word)}" for word in words)
    return _spliced(project, texts, after._replace(start=after.end), "".join(new))


def _removed(project: Path, texts: Texts, words: list[Word], valued: bool) -> Texts:
    """Take out a flag, and its value if `words` has that too."""
    origin = span_of(words[0].text[: len(words[0].plain.partition("=")[0])])
    spans = [span for word in words for span in word.ends[:1] if span.syntax in ("element", "statement")]
    if len(spans) == len(words):
        for span in sorted(spans, reverse=True):
            texts = _spliced(project, texts, *next(_removals(Sources(project, texts).text(span.file), span)))
        return texts
    if origin is None or origin.file.startswith("$"):
        return texts
    text = Sources(project, texts).text(origin.file)
    return texts | {origin.file: shell.without_flag(text, text[origin.start : origin.end], valued, origin.start)}


def _removals(text: str, span: Span) -> Iterator[tuple[Span, str]]:
    """Yield what to replace, and with what, to remove an element of a list with its comma."""
    if span.syntax == "statement":
        yield span, "pass"
    if comma := re.search(r",\s*\Z", text[: span.start]):
        yield span._replace(start=comma.start()), ""
    comma = re.match(r"(\s*,[ \t]*)?", text[span.end :])
    yield span._replace(end=span.end + (comma.end() if comma else 0)), ""
