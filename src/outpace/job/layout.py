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
    """Return the index of SCRIPT in `bash -c SCRIPT` or `sbatch --wrap SCRIPT`, or None.

    `bash -c` may follow a launcher.
    """
    program, _, start = slurm.split(words)
    if program == "sbatch" and "--wrap" in words[: start - 1]:
        return words.index("--wrap") + 1
    start = launchers.prefix_of(words).length
    inline = len(words) > start + 2 and Path(words[start]).name in SHELLS
    return start + 2 if inline and re.fullmatch(r"-[a-z]*c", words[start + 1]) else None


def wrapped_script(project: Path, command: Command) -> str | None:
    """Return the name of the project's shell script that the command runs, or None."""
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
    """Return the shell script that the command runs, from a file or an argument, or ""."""
    script = wrapped_script(project, command)
    inline = inline_script_index(command.words)
    if script:
        return read_text(project / script)
    return command.words[inline] if inline else ""


@dataclass(frozen=True)
class Layout:
    project: Path
    command: Command
    script: str | None
    statement: shell.Statement | None
    """The statement that launches the job, in a script file or the argument of `bash -c`."""
    seen: tuple[str, ...] = ()
    """The job's arguments, as the probe saw them."""
    ranks: int = 1
    patched: Mapping[str, str] = field(default_factory=dict)
    """Texts to read in place of the saved files, by name."""

    @classmethod
    def of(cls, project: Path, command: Command, entry: str | None = None) -> "Layout":
        statement = shell.launch_statement(script_text(project, command), [entry] if entry else [])
        return cls(project, command, wrapped_script(project, command), statement)

    @cached_property
    def _sources(self) -> Sources:
        return Sources(self.project, {**self.patched, COMMAND: self.command.text()})

    @cached_property
    def calls(self) -> list[Call]:
        """Each program that the command may start, after following its wrappers."""
        return routes.ends(self._sources)

    def route(self, editable: Collection[str] = (), launch_line: str = "") -> int | None:
        """Return the index in `calls` of the job, or None if that cannot be told."""
        file, _, line = launch_line.rpartition(":")
        named = [i for i, call in enumerate(self.calls) if launch_line and call.site.file == file]
        if named:
            return min(
                named,
                key=lambda index: abs(routes.line_of(self.calls[index], self._sources) - int(line)),
            )
        found = (
            routes.as_seen(self.calls, self._sources, self.seen, self.ranks) if self.seen else None
        )
        return routes.likeliest(self.calls, self._sources, editable) if found is None else found

    def launch_line(self, editable: Collection[str]) -> str:
        """Return the `file:line` that starts the job, or "" if it is found without the probe."""
        found = self.route(editable)
        if found is None or found == routes.likeliest(self.calls, self._sources, editable):
            return ""
        if (
            len(self.calls) == 1
            and not self.wrappers
            and inline_script_index(self.command.words) is None
        ):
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
        known = (
            {name: plain(value) for name, value in self.job.variables.items()} if self.job else {}
        )
        return {**os.environ, **self.command.environment, **known}

    @property
    def arguments(self) -> list[str]:
        """The words that the job itself gets, as far as they are known without running it."""
        return self.words[shell.entry_index(self.words) + 1 :]

    @property
    def launcher_words(self) -> list[str]:
        return self.words[: shell.entry_index(self.words)]

    def files(self, words: list[str], suffixes: tuple[str, ...]) -> list[str]:
        """Return the project's files with one of these suffixes that the words name."""
        # A word may also be `--flag=file`, or `file.py:name`.
        values = [re.sub(r"(?<=\.py):[\w.]+$", "", word.rpartition("=")[2]) for word in words]
        folders = self.job.folders if self.job else (self.project,)
        names = (
            self._sources.find(value, folders)
            for value in values
            if value.lower().endswith(suffixes)
        )
        return list(dict.fromkeys(filter(None, names)))

    def sources(self, more_words: list[str]) -> list[str]:
        """Return the wrappers, the job's script, and the Python and config files named."""
        named = self.files([*self.words, *more_words], (".py", *config_files.SUFFIXES))
        return list(dict.fromkeys(filter(None, [self.script, *self.wrappers, self.entry, *named])))


def names_a_port(project: Path, command: Command) -> bool:
    """Return whether the command or its script chooses a network port."""
    text = f"{command.text()} {script_text(project, command)}"
    return bool(re.search(r"(?<![a-z])port\b|rdzv[-_]endpoint", text, re.IGNORECASE))
