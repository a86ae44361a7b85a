"""Tells whether a change touches evaluation or checkpoints, from its changed lines and words."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path

from outpace.job.config_files import SUFFIXES
from outpace.job.layout import Layout
from outpace.job.variant import Variant, content_of

EVALUATION = re.compile(
    r"(?<![a-z])(eval(uat(e|ion|or))?|valid(ate|ation)|val)(?![a-z])", re.IGNORECASE
)
OUTSIDE_TRAINING = re.compile(r"not [\w.]*\.training|is_grad_enabled|inference_mode")
"""Matches, in a model's patch, a branch that no audited update takes."""
# Not `checkpoint` alone, which mostly means recomputation.
CHECKPOINTS = re.compile(
    r"(?<![a-z])(sav(e|ing)(?!_for_backward)|resum(e|ing)|state_dict|torch\.load)(?![a-z])"
    r"|(ckpt|checkpoint)[-_](dir|path|every|interval)",
    re.IGNORECASE,
)
_HEADER = re.compile(r"\s*(def \w+|(if|elif) .*|[\w.-]+:\s*$)")


@dataclass(frozen=True)
class ChangedFile:
    old_name: str
    old: str
    new_name: str
    new: str


def changed_files(project: Path, baseline: Variant, candidate: Variant) -> list[ChangedFile]:
    """Return the files that differ, and the scripts that only one side's command names."""

    def text(side: Variant, name: str) -> str:
        content = side.files.get(name, content_of(project / name)) or b""
        return content.decode("utf-8-sig", errors="replace")

    named = _named(project, baseline, candidate)
    only = [[name for name in ours if name not in theirs] for ours, theirs in (named, named[::-1])]
    same_name = [(name, name) for name in sorted({*baseline.files, *candidate.files})]
    return [
        ChangedFile(old, text(baseline, old), new, text(candidate, new))
        for old, new in [*same_name, *zip(*only, strict=False)]
    ]


def _named(project: Path, *sides: Variant) -> list[list[str]]:
    return [Layout.of(project, side.command).sources([]) for side in sides]


def changed_text(project: Path, baseline: Variant, candidate: Variant, bare: bool = False) -> str:
    """Return the lines and words in which the sides' files and commands differ.

    Unless `bare`, the headers that the changed lines stand under are included.
    """
    named = _named(project, baseline, candidate)
    found = []
    for file in changed_files(project, baseline, candidate):
        if file.old_name.endswith((".py", *SUFFIXES)):
            found += _changed_lines(file.old.splitlines(), file.new.splitlines(), bare)
        elif not file.old_name.endswith((".md", ".rst", ".txt")):
            found += _changed_words(file.old, file.new, [])
    return "\n".join(
        found
        + _changed_words(baseline.command.text(), candidate.command.text(), named[0] + named[1])
    )


def _changed_words(old: str, new: str, files: list[str]) -> list[str]:
    """Return the words that only one text has, each with its flag if it is a flag's value."""

    def options(text: str) -> set[str]:
        words = [word for word in text.split() if word not in files]
        pairs = zip(["", *words], words, strict=False)
        return {
            f"{flag} {word}" if flag.startswith("-") and word[0] != "-" else word
            for flag, word in pairs
        }

    return [re.sub(r"[^\s=]*/\S*", "", option) for option in options(old) ^ options(new)]


def _changed_lines(old: list[str], new: list[str], bare: bool) -> list[str]:
    lines = []
    matcher = difflib.SequenceMatcher(None, old, new)
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        if tag != "equal" and bare:
            lines += old[old_start:old_end] + new[new_start:new_end]
        elif tag != "equal":
            lines += _with_headers(old, old_start, old_end) + _with_headers(new, new_start, new_end)
    return [line.partition("#")[0] for line in lines]


def _with_headers(lines: list[str], start: int, end: int) -> list[str]:
    """Return these lines, and the function names, conditions and parent keys above them."""
    found = [line for line in lines[start:end] if line.strip()]
    indent = min((len(line) - len(line.lstrip()) for line in found), default=0)
    for line in reversed(lines[:start]):
        if re.match(r"\s*\w", line) and len(line) - len(line.lstrip()) < indent:
            indent = len(line) - len(line.lstrip())
            if header := _HEADER.match(line):
                found.append(header[0])
    return found
