"""A launch command: leading environment assignments, then words."""

import os
import re
import shlex
from pathlib import Path

from pydantic import BaseModel

from outpace.errors import OutpaceError
from outpace.redaction import PLACEHOLDER, hide_in_environment

ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


class Command(BaseModel, frozen=True):
    words: tuple[str, ...]
    environment: dict[str, str] = {}

    @classmethod
    def from_words(cls, words: list[str]) -> "Command":
        if len(words) == 1 and " " in words[0] and not Path(words[0][:255]).exists():
            return cls.from_text(words[0])
        return cls._from_split(words)

    @classmethod
    def from_text(cls, text: str) -> "Command":
        """Parse a command line. One that needs a shell becomes `bash -c TEXT`."""
        try:
            words = shlex.split(text.replace("\\\n", " "))
        except ValueError as error:
            raise OutpaceError(
                f"The command cannot be read: {error}.", "Check its quotes."
            ) from None
        unquoted = re.sub(r"""'[^']*'|\\.|"(?:\\.|[^"\\$`])*\"""", "", PLACEHOLDER.sub("", text))
        needs_shell = re.search(r"[|&;<>$`*]|(^|\s)~/", unquoted)
        return cls._from_split(["bash", "-c", text] if needs_shell else words)

    @classmethod
    def _from_split(cls, words: list[str]) -> "Command":
        if words[:1] == ["sbatch"]:  # split `--wrap=SCRIPT`, so that the script can be edited
            words = [
                part
                for word in words
                for part in (word.split("=", 1) if word[:7] == "--wrap=" else [word])
            ]
        words = hide_in_environment(words)
        if words[:1] == ["env"] and len(words) > 1 and not words[1].startswith("-"):
            words = words[1:]
        environment: dict[str, str] = {}
        while words and (assignment := ASSIGNMENT.fullmatch(words[0])):
            environment[assignment[1]] = assignment[2]
            words = words[1:]
        if not words:
            raise OutpaceError(
                "No command was given.",
                "Put it after `--`, as in: outpace optimize -- python train.py",
            )
        return cls(words=tuple(words), environment=environment)

    def text(self) -> str:
        """Return the command quoted for a shell.

        A hidden secret shows as the variable that must hold it.
        """
        assignments = [f"{name}={_quote(value)}" for name, value in self.environment.items()]
        return " ".join([*assignments, *map(_quote, self.words)])

    def with_secrets(self) -> "Command":
        """Return the command with each hidden secret filled in from the environment."""
        return Command(
            words=tuple(map(_reveal, self.words)),
            environment={name: _reveal(value) for name, value in self.environment.items()},
        )


def _quote(word: str) -> str:
    parts = PLACEHOLDER.split(word)
    if len(parts) == 1:
        return shlex.quote(word)
    return "".join(
        f'"${{{part}}}"' if i % 2 else part and shlex.quote(part) for i, part in enumerate(parts)
    )


def _reveal(word: str) -> str:
    for name in PLACEHOLDER.findall(word):
        if name not in os.environ:
            raise OutpaceError(
                "The command holds a secret, which Outpace does not store.",
                f"Export it as {name} and try again.",
            )
    return PLACEHOLDER.sub(lambda found: os.environ[found[1]], word)
