"""A job with some settings changed: the exact command and files that are measured, and then delivered."""

import difflib
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from outpace.errors import OutpaceError
from outpace.job import config_files, flags, layout, shell
from outpace.job.changed_lines import Lines
from outpace.job.command import Command
from outpace.job.patch import Patch, patched
from outpace.job.spec import Choice, Job, Setting, Value
from outpace.redaction import redact


@dataclass(frozen=True)
class Intent:
    """What a variant is meant to change in the running job, which its timed launches are checked against."""

    settings: dict[str, Setting] = field(default_factory=dict)
    """All of the job's, also those that stay."""
    choice: Choice = field(default_factory=dict)
    lines: dict[str, Lines] = field(default_factory=dict)
    """For each patch, the lines of which one must run."""
    compiling: dict[str, bool] = field(default_factory=dict)
    """The changes that only ask for compilation, and whether each turns it on."""
    wrappers: tuple[str, ...] = ()
    """The names of the programs and files that stand between the command and the job."""


@dataclass(frozen=True)
class Variant:
    command: Command
    files: dict[str, bytes | None] = field(default_factory=dict)
    """New contents, by name inside the project. None removes a file."""
    sealed: bool = False
    """It holds code that a model wrote, and runs without keys, evidence or network."""
    hidden: tuple[Path, ...] = ()
    """Further files that a seal hides, such as an evaluator's."""
    intent: Intent = field(default_factory=Intent, compare=False)

    @property
    def key(self) -> str:
        contents = sorted((name, sha256(content)) for name, content in self.files.items())
        return hashlib.sha256(repr((self.command.text(), contents)).encode()).hexdigest()[:12]


def sha256(content: bytes | None) -> str:
    return "absent" if content is None else hashlib.sha256(content).hexdigest()


def content_of(path: Path) -> bytes | None:
    return path.read_bytes() if path.is_file() else None


def hashes(project: Path, names: list[str]) -> dict[str, str]:
    return {name: sha256(content_of(project / name)) for name in sorted(names)}


def build(project: Path, job: Job, choice: Choice, patches: Sequence[Patch] = ()) -> Variant:
    command = job.launch
    words, environment = list(command.words), dict(command.environment)
    texts = patched({name: layout.read_text(project / name) for patch in patches for name in patch.files}, patches)
    for name, value in choice.items():
        setting = job.settings[name]
        try:
            if setting.env:
                environment[setting.env] = str(value)
            elif setting.file:
                text = texts.get(setting.file) or layout.read_text(project / setting.file)
                if setting.key:
                    texts[setting.file] = config_files.with_value(setting.file, text, setting.key, value)
                else:
                    texts[setting.file] = _edit_script(text, job, setting, value)
            elif (inline := layout.inline_script_index(words)) is not None:
                words[inline] = _edit_script(words[inline], job, setting, value)
            else:
                words = flags.applied(words, setting, value)
        except (OSError, ValueError) as error:
            raise OutpaceError(
                f"The setting {name} cannot be written to {setting.file or 'the command'}: {error}.",
                "Correct or remove that setting in outpace.yaml.",
            ) from None
    files: dict[str, bytes | None] = {name: layout.encode(text) for name, text in texts.items()}
    changed = {name: content for name, content in files.items() if content != content_of(project / name)}
    return Variant(Command(words=tuple(words), environment=environment), changed, intent=Intent(job.settings, choice))


def diff(project: Path, before: Variant, after: Variant) -> str:
    """A unified diff for people to read, without secrets."""
    lines: list[str] = []
    for name in sorted({*before.files, *after.files}):
        old, new = (side.files.get(name, content_of(project / name)) or b"" for side in (before, after))
        if b"\0" in old + new:
            lines.append(f"Binary file {name} differs")
        else:
            old_lines, new_lines = (content.decode(errors="replace").splitlines() for content in (old, new))
            lines += difflib.unified_diff(old_lines, new_lines, f"a/{name}", f"b/{name}", lineterm="")
    return redact("".join(line + "\n" for line in lines))


def _edit_script(text: str, job: Job, setting: Setting, value: Value) -> str:
    statement = shell.launch_statement(text, [Path(name).name for name in job.editable])
    if statement is None:
        raise ValueError("no line of the script launches Python")
    edit = flags.edit(statement.words, setting, value)
    text = statement.rewritten(edit.replaced, edit.added, edit.after)
    for flag in flags.unwanted(setting, value):
        if not flags.find(statement.words, flag, setting.launcher):
            text = shell.without_flag(text, flag, setting.style != "switch" or flag in setting.drops)
    return text
