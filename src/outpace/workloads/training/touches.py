"""Whether a change touches evaluation or checkpoints, read from the lines and words that it changes."""

import difflib
import re
from pathlib import Path

from outpace.job.layout import Layout
from outpace.job.variant import Variant, content_of

EVALUATION = re.compile(r"(?<![a-z])(eval(uat(e|ion|or))?|valid(ate|ation)|val)(?![a-z])", re.IGNORECASE)
# Not `checkpoint` alone, which mostly means recomputation.
CHECKPOINTS = re.compile(
    r"(?<![a-z])(sav(e|ing)(?!_for_backward)|resum(e|ing)|state_dict|torch\.load)(?![a-z])"
    r"|(ckpt|checkpoint)[-_](dir|path|every|interval)",
    re.IGNORECASE,
)
_BLOCK = re.compile(r"\s*(def|if|elif|for|with) ")


def changed_text(project: Path, baseline: Variant, candidate: Variant) -> str:
    def text(side: Variant, name: str) -> list[str]:
        content = side.files.get(name, content_of(project / name)) or b""
        return content.decode(errors="replace").splitlines()

    named = [Layout.of(project, side.command).sources([]) for side in (baseline, candidate)]
    only = [[name for name in ours if name not in theirs] for ours, theirs in (named, named[::-1])]
    files = [(name, name) for name in {*baseline.files, *candidate.files}] + list(zip(*only, strict=False))
    lines = [line for old, new in files for line in _changed(text(baseline, old), text(candidate, new))]
    words = [
        set(side.command.text().split()) - set(names) for side, names in zip((baseline, candidate), named, strict=True)
    ]
    return "\n".join([*lines, *(word for word in words[0] ^ words[1] if "/" not in word)])


def _changed(old: list[str], new: list[str]) -> list[str]:
    lines = []
    for tag, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if tag != "equal":
            lines += _with_headers(old, old_start, old_end) + _with_headers(new, new_start, new_end)
    return [line.partition("#")[0] for line in lines]


def _with_headers(lines: list[str], start: int, end: int) -> list[str]:
    """Some lines, and the `def` and `if` lines that they stand under."""
    found = [line for line in lines[start:end] if line.strip()]
    indent = min((len(line) - len(line.lstrip()) for line in found), default=0)
    for line in reversed(lines[:start]):
        if _BLOCK.match(line) and len(line) - len(line.lstrip()) < indent:
            found.append(line)
            indent = len(line) - len(line.lstrip())
    return found
