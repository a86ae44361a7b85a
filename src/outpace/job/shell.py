"""Finds the statement of a shell script that launches the job, and rewrites its words in place."""

import re
import shlex
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import PurePath

from outpace.job import launchers

_TOKEN = re.compile(
    r"""(?P<space>[ \t]+|\\\r?\n|(?<!\S)\#[^\n]*)
      | (?P<redirect>(?:\d*|&)[<>]+&?[ \t]*(?:"[^"]*"|'[^']*'|[^\s;|&"'])*)
      | (?P<end>[\r\n;|&()])
      | (?P<word>(?:\$\(\([^)]*\)\)|\$\([^)]*\)|\$\{[^}]*\}|"(?:\\.|[^"\\])*"|'[^']*'|`[^`]*`
                  |\\[^\r\n]|[^\s;|&()<>\\"'`])+)""",
    re.VERBOSE | re.DOTALL,
)
_LAUNCHER = re.compile(
    r"python[\d.]*|torchrun|accelerate|deepspeed|trl|axolotl|llamafactory-cli|lmf|vllm|llama-server|transformers"
    r"|\$\{?\w*(PYTHON|LAUNCH)\w*\}?",
    re.I,
)
_PYTHON_PATH = re.compile(r"(?<![\w$])PYTHONPATH=")


@dataclass(frozen=True)
class Statement:
    script: str
    spans: list[tuple[int, int]]

    @property
    def words(self) -> list[str]:
        return [_unquote(self.script[start:end]) for start, end in self.spans]

    @property
    def forwards_arguments(self) -> bool:
        return any(word in ("$@", "${@}", "$*") for word in self.words)

    def rewritten(self, replaced: dict[int, str | None], added: list[str], after: int) -> str:
        """The script with some words replaced or dropped, and others added after one."""
        text, end = self.script, self.spans[after][1]
        for index in sorted({*replaced, after}, reverse=True):
            if index == after:
                text = text[:end] + "".join(" " + shlex.quote(word) for word in added) + text[end:]
            if index not in replaced:
                continue
            (start, stop), word = self.spans[index], replaced[index]
            if word is None:
                text = text[: self.spans[index - 1][1]] + text[stop:]
            else:
                text = text[:start] + shlex.quote(word) + text[stop:]
        return text


def launch_statement(script: str, entries: Collection[str] = ()) -> Statement | None:
    """The statement that names one of the job's own scripts, else the launch with the most options."""
    statements = [Statement(script, spans) for spans in _split(script)]
    found = [s for s in statements if s.words[0] not in ("echo", "printf") and launches(s.words)]
    named = [s for s in found if any(PurePath(word).name in entries for word in s.words)]
    return max(reversed(named or found), key=lambda s: (s.forwards_arguments, len(s.spans)), default=None)


def calls(script: str, program: re.Pattern[str]) -> Iterator[list[str]]:
    """The words after each use of a program, also inside quotes and `$(...)`."""
    for found in program.finditer(script):
        line = script[script.rfind("\n", 0, found.start()) + 1 : found.start()]
        if not re.search(r"(^|\s)#|\b(echo|printf)\b[^;|&(]*$", line):
            rest = script[found.end() :]
            yield next((Statement(rest, spans).words for spans in _split(rest[:4000])), [])


def without_flag(script: str, flag: str, valued: bool, at: int | None = None) -> str:
    """Remove a flag from the arrays and strings in which a script gathers them: everywhere, or only at one offset."""
    whole = r"""\$\(\([^)]*\)\)|\$\([^)]*\)|`[^`]*`|"[^-"\n][^"\n]*"|'[^-'\n][^'\n]*'"""
    value = rf"""(?:(?:=|[ \t]+)(?:{whole}|[^-\s"'#)\\][^\s"')\\]*))?""" if valued else ""
    name = re.escape(flag)
    word = rf"""(?:(?<![\w=])(?:"{name}(?:=[^"\s]*)?"|'{name}(?:=[^'\s]*)?')|(?<![\w-]){name}(?![\w-])){value}"""
    whole_line = rf"(?<!\\\n)^[ \t]*{word}[ \t]*\r?\n|^[ \t]*{word}[ \t]*\\\r?\n"
    last_line = rf"[ \t]*\\\r?\n[ \t]*{word}(?=[ \t]*\r?$)"

    def rest(found: re.Match[str]) -> str:
        is_meant = not found["comment"] and (at is None or found.start() <= at < found.end())
        return "" if is_meant else found[0]

    return re.sub(rf"(?m){whole_line}|{last_line}|(?<!\S)(?P<comment>#.*)|[ \t]?{word}", rest, script)


def loose_words(script: str) -> list[str]:
    """Every word outside comments, also in arrays and strings, with the variables that hold plain numbers filled in."""
    text = re.sub(r"(?m)(?<!\S)#.*", "", script)
    numbers = dict(re.findall(r"(?m)^\s*(?:export )?(\w+)=[\"']?(\d+)[\"']?\s*$", text))
    text = re.sub(r"\$\{?(\w+)\}?", lambda found: numbers.get(found[1], found[0]), text)
    return re.findall(r"""[^\s"'()\\]+""", text)


def keep_on_python_path(script: str, variable: str) -> str:
    """Make every assignment to PYTHONPATH keep the folder in `variable` at its front."""
    return _PYTHON_PATH.sub(lambda found: f'{found[0]}"${variable}":', script)


def entry_index(words: list[str]) -> int:
    """Where the launcher's own options end and the job's begin."""
    start = launchers.prefix_of(words).length
    for index, word in list(enumerate(words))[start:]:
        if word.endswith(".py"):
            return index
        module = words[index + 1] if word in ("-m", "--module") and index + 1 < len(words) else "torch."
        if not module.startswith(("torch.", "accelerate.", "-")):
            return index + 1
    return start if start < len(words) else 0


def launches(words: list[str]) -> bool:
    return any(_LAUNCHER.fullmatch(PurePath(word).name) or word.endswith(".py") for word in words if word)


def _split(script: str) -> list[list[tuple[int, int]]]:
    statements: list[list[tuple[int, int]]] = [[]]
    for token in _TOKEN.finditer(script):
        if token.lastgroup == "end":
            statements.append([])
        elif token.lastgroup == "word":
            statements[-1].append(token.span())
    return [spans for spans in statements if spans]


def _unquote(word: str) -> str:
    try:
        return " ".join(shlex.split(word))
    except ValueError:
        return word
