"""What a command names: its wrappers, its arguments and its config files."""

import os
import re
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from outpace.job import config_files, launchers, shell, slurm
from outpace.job.command import Command
from outpace.job.project_files import encode as encode
from outpace.job.project_files import project_file as project_file
from outpace.job.project_files import read_text as read_text
from outpace.job.wrappers import python, routes
from outpace.job.wrappers.bash import SHELLS
from outpace.job.wrappers.traced import COMMAND, Call, Sources, plain


def inline_script_index(words: tuple[str, ...] | list[str]) -> int | None:
    """Where the script is in `bash -c SCRIPT`, which may follow a launcher, or in `sbatch --wrap SCRIPT`."""
    program, _, start = slurm.split(words)
    if program == "sbatch" and "--wrap" in words[: start - 1]:
        return words.index("--wrap") + 1
    start = launchers.prefix_of(words).length
    inline = len(words) > start + 2 and Path(words[start]).name in SHELLS
    return start + 2 if inline and re.fullmatch(r"-[a-z]*c", words[start + 1]) else None


def wrapped_script(project: Path, command: Command) -> str | None:
    program = slurm.split(command.words)[0]
    words = list(command.words[launchers.prefix_of(command.words).length :])
    if not words or program == "sbatch":
        return project_file(project, words[0]) if words else None
    if Path(words[0]).name in SHELLS and inline_script_index(words) is None:
        return next(filter(None, (project_file(project, word) for word in words[1:])), None)
    name = project_file(project, shutil.which(words[0]) or words[0])
    is_shell = name and re.match(rf"#![^\n]*\b({'|'.join(SHELLS)})\b", read_text(project / name))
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
    seen: tuple[str, ...] = ()
    """The job's arguments, as the probe saw them."""
    ranks: int = 1
    patched: Mapping[str, str] = field(default_factory=dict)
    """The files that are to be read otherwise than they are saved."""

    @classmethod
    def of(cls, project: Path, command: Command, entry: str | None = None) -> "Layout":
        statement = shell.launch_statement(script_text(project, command), [entry] if entry else [])
        return cls(project, command, wrapped_script(project, command), statement)

    @cached_property
    def _sources(self) -> Sources:
        return Sources(self.project, {**self.patched, COMMAND: self.command.text()})

    @cached_property
    def calls(self) -> list[Call]:
        """Each program that the command may start in the end."""
        return routes.ends(self._sources)

    def route(self, editable: Collection[str] = (), launch_line: str = "") -> int | None:
        """Return which of `calls` is the job, if that can be told."""
        file, _, line = launch_line.rpartition(":")
        if named := [index for index, call in enumerate(self.calls) if launch_line and call.site.file == file]:
            return min(named, key=lambda index: abs(routes.line_of(self.calls[index], self._sources) - int(line)))
        found = routes.as_seen(self.calls, self._sources, self.seen, self.ranks) if self.seen else None
        return routes.likeliest(self.calls, self._sources, editable) if found is None else found

    def launch_line(self, editable: Collection[str]) -> str:
        """Return the job's file and line, where only the probe can tell it from another."""
        found = self.route(editable)
        if found is None or found == routes.likeliest(self.calls, self._sources, editable):
            return ""
        if len(self.calls) == 1 and not self.wrappers and inline_script_index(self.command.words) is None:
            return ""
        return f"{self.calls[found].site.file}:{routes.line_of(self.calls[found], self._sources)}"

    @cached_property
    def job(self) -> Call | None:
        found = self.route()
        return None if found is None else self.calls[found]

    @property
    def entry(self) -> str | None:
        """The project's Python file that the job's line names."""
        return python.file_of(self.job, self._sources) if self.job else None

    @property
    def wrappers(self) -> list[str]:
        """The project's files that may stand between the command and the job."""
        return list(dict.fromkeys(name for call in self.calls for name in call.files))

    @property
    def words(self) -> list[str]:
        """The job's line with its variables filled in, after any launcher such as `uv run`."""
        words = list(self.command.words)
        return self.job.plain if self.job else words[launchers.prefix_of(words).length :]

    @property
    def variables(self) -> dict[str, str]:
        """The job's environment, as far as it can be read without running anything."""
        known = {name: plain(value) for name, value in self.job.variables.items()} if self.job else {}
        return {**os.environ, **self.command.environment, **known}

    @property
    def arguments(self) -> list[str]:
        """The words that the job itself gets, as far as they can be read without running anything."""
        return self.words[shell.entry_index(self.words) + 1 :]

    @property
    def launcher_words(self) -> list[str]:
        return self.words[: shell.entry_index(self.words)]

    def files(self, words: list[str], suffixes: tuple[str, ...]) -> list[str]:
        values = [re.sub(r"(?<=\.py):[\w.]+$", "", word.rpartition("=")[2]) for word in words]  # also file.py:name
        folders = self.job.folders if self.job else (self.project,)
        names = (self._sources.find(value, folders) for value in values if value.lower().endswith(suffixes))
        return list(dict.fromkeys(filter(None, names)))

    def sources(self, more_words: list[str]) -> list[str]:
        named = self.files([*self.words, *more_words], (".py", *config_files.SUFFIXES))
        return list(dict.fromkeys(filter(None, [self.script, *self.wrappers, self.entry, *named])))
