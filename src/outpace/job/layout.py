"""What a command names: the shell script that it may wrap, its arguments and its config files."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from outpace.job import config_files, shell, slurm
from outpace.job.command import Command

_SHELLS = ("bash", "sh", "zsh", "dash")
_MOST_BYTES = 1 << 20


def read_text(path: Path) -> str:
    """Every byte survives a round trip through this and `encode`: line ends, a BOM, any encoding."""
    return path.read_bytes().decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def project_file(project: Path, word: str) -> str | None:
    """The name inside `project` of the small file that `word` points to."""
    try:
        path = (project / word).resolve()
        if path.is_file() and path.stat().st_size <= _MOST_BYTES and path.is_relative_to(project):
            return path.relative_to(project).as_posix()
    except (OSError, ValueError, RuntimeError):
        pass  # most words are not paths at all
    return None


def inline_script_index(words: tuple[str, ...] | list[str]) -> int | None:
    """Where the script is in `bash -c SCRIPT`, which may follow `srun`, or in `sbatch --wrap SCRIPT`."""
    program, _, start = slurm.split(words)
    if program == "sbatch" and "--wrap" in words[: start - 1]:
        return words.index("--wrap") + 1
    inline = len(words) > start + 2 and Path(words[start]).name in _SHELLS
    return start + 2 if inline and re.fullmatch(r"-[a-z]*c", words[start + 1]) else None


def wrapped_script(project: Path, command: Command) -> str | None:
    program, _, start = slurm.split(command.words)
    words = list(command.words[start:])
    if not words or program == "sbatch":
        return project_file(project, words[0]) if words else None
    if Path(words[0]).name in _SHELLS and inline_script_index(words) is None:
        return next(filter(None, (project_file(project, word) for word in words[1:])), None)
    name = project_file(project, shutil.which(words[0]) or words[0])
    is_shell = name and re.match(rf"#![^\n]*\b({'|'.join(_SHELLS)})\b", read_text(project / name))
    return name if is_shell else None


def script_text(project: Path, command: Command) -> str:
    """Of the shell script that the command runs, be that a file or an argument."""
    script, inline = wrapped_script(project, command), inline_script_index(command.words)
    return read_text(project / script) if script else command.words[inline] if inline else ""


@dataclass(frozen=True)
class Layout:
    project: Path
    command: Command
    script: str | None
    statement: shell.Statement | None
    """The launch inside the script, be that a file or the argument of `bash -c`."""

    @classmethod
    def of(cls, project: Path, command: Command, entry: str | None = None) -> "Layout":
        statement = shell.launch_statement(script_text(project, command), [entry] if entry else [])
        return cls(project, command, wrapped_script(project, command), statement)

    @property
    def words(self) -> list[str]:
        return [*(self.statement.words if self.statement else []), *self.command.words]

    @property
    def arguments(self) -> list[str]:
        """The words that the job itself gets, as far as they can be read without running anything."""
        return self.words[shell.entry_index(self.words) + 1 :]

    @property
    def launcher_words(self) -> list[str]:
        return self.words[: shell.entry_index(self.words)]

    @property
    def all_words(self) -> list[str]:
        """Also those that a script keeps in variables."""
        return [*shell.loose_words(self.statement.script if self.statement else ""), *self.command.words]

    def files(self, words: list[str], suffixes: tuple[str, ...]) -> list[str]:
        values = [re.sub(r"(?<=\.py):[\w.]+$", "", word.rpartition("=")[2]) for word in words]  # also file.py:name
        names = (project_file(self.project, value) for value in values if value.lower().endswith(suffixes))
        return list(dict.fromkeys(filter(None, names)))

    def sources(self, more_words: list[str]) -> list[str]:
        named = self.files([*self.words, *more_words], (".py", *config_files.SUFFIXES))
        return [self.script, *named] if self.script else named
