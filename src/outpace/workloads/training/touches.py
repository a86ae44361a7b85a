"""Whether a change touches evaluation or checkpoints, read from the lines and words that it changes."""

import difflib
import re
from pathlib import Path

from outpace.job.config_files import SUFFIXES
from outpace.job.layout import Layout
from outpace.job.variant import Variant, content_of

EVALUATION = re.compile(r"(?<![a-z])(eval(uat(e|ion|or))?|valid(ate|ation)|val)(?![a-z])", re.IGNORECASE)
OUTSIDE_TRAINING = re.compile(r"not [\w.]*\.training|is_grad_enabled|inference_mode")
"""In a model's patch, a branch that no audited update takes."""
# Not `checkpoint` alone, which mostly means recomputation.
CHECKPOINTS = re.compile(
    r"(?<![a-z])(sav(e|ing)(?!_for_backward)|resum(e|ing)|state_dict|torch\.load)(?![a-z])"
    r"|(ckpt|checkpoint)[-_](dir|path|every|interval)",
    re.IGNORECASE,
)
_HEADER = re.compile(r"\s*(def \w+|(if|elif) .*|[\w.-]+:\s*$)")


def changed_text(project: Path, baseline: Variant, candidate: Variant, bare: bool = False) -> str:
    """Unless `bare`, with the headers that the changed lines stand under."""

    def text(side: Variant, name: str) -> list[str]:
        content = side.files.get(name, content_of(project / name)) or b""
        return content.decode(errors="replace").splitlines()

    named = [Layout.of(project, side.command).sources([]) for side in (baseline, candidate)]
    only = [[name for name in ours if name not in theirs] for ours, theirs in (named, named[::-1])]
    found = []
    for old, new in [(name, name) for name in {*baseline.files, *candidate.files}] + list(zip(*only, strict=False)):
        before, after = text(baseline, old), text(candidate, new)
        if old.endswith((".py", *SUFFIXES)):
            found += _changed_lines(before, after, bare)
        elif not old.endswith((".md", ".rst", ".txt")):
            found += _changed_words(" ".join(before), " ".join(after), [])
    return "\n".join(found + _changed_words(baseline.command.text(), candidate.command.text(), named[0] + named[1]))


def _changed_words(old: str, new: str, files: list[str]) -> list[str]:
    """Each with its flag, if it is a flag's value."""

    def options(text: str) -> set[str]:
        words = [word for word in text.split() if word not in files]
        pairs = zip(["", *words], words, strict=False)
        return {f"{flag} {word}" if flag.startswith("-") and word[0] != "-" else word for flag, word in pairs}

    return [re.sub(r"[^\s=]*/\S*", "", option) for option in options(old) ^ options(new)]


def _changed_lines(old: list[str], new: list[str], bare: bool) -> list[str]:
    lines = []
    for tag, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if tag != "equal" and bare:
            lines += old[old_start:old_end] + new[new_start:new_end]
        elif tag != "equal":
            lines += _with_headers(old, old_start, old_end) + _with_headers(new, new_start, new_end)
    return [line.partition("#")[0] for line in lines]


def _with_headers(lines: list[str], start: int, end: int) -> list[str]:
    """Some lines, and the function names, conditions and parent keys that they stand under."""
    found = [line for line in lines[start:end] if line.strip()]
    indent = min((len(line) - len(line.lstrip()) for line in found), default=0)
    for line in reversed(lines[:start]):
        if re.match(r"\s*\w", line) and len(line) - len(line.lstrip()) < indent:
            indent = len(line) - len(line.lstrip())
            found += [header[0]] if (header := _HEADER.match(line)) else []
    return found
