"""Where a job says that it writes."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from outpace.errors import OutpaceError
from outpace.experience.catalogue import plain_name
from outpace.job.facts import Facts
from outpace.job.stacks import configs, written
from outpace.redaction import redact

_OUTPUT = re.compile(
    r"(out(put)?|save|log(ging|s)?|ckpt|checkpoints?|results?|runs?|work|dump"
    r"|(default_)?root|exp|snapshot)"
    r"(_?(dir|path|folder|file|uri|url|to))?"
)
_REMOTE = re.compile(r"(s3a?|gc?s|az|abfss?|hdfs|oss|hf)://")


def _named(facts: Facts) -> Iterator[tuple[str, str]]:
    """Return the name and value of each option or variable that names an output path."""
    values = [
        (option.name, option.value) for option in [*written.options(facts), *configs.options(facts)]
    ]
    values += [(option.name, option.value) for option in facts.description.options]
    own = {
        name: value
        for name, value in facts.layout.variables.items()
        if os.environ.get(name) != value
    }
    own |= facts.layout.command.environment
    values += [*own.items(), *facts.description.constants.items()]
    if facts.layout.statement:
        values += re.findall(r"""(\w+)=["']?([^\s"'$]+)""", facts.layout.statement.script)
    return (
        (n, value)
        for n, value in values
        if isinstance(value, str) and _OUTPUT.fullmatch(plain_name(n))
    )


def refuse_remote(facts: Facts) -> None:
    """Raise if the job writes to remote storage, which a trial would overwrite."""
    for name, value in _named(facts):
        if _REMOTE.match(value):
            raise OutpaceError(
                f"The job writes to {redact(value)} ({name}), which a trial would overwrite.",
                "Point that at a local folder while you optimise, and back afterwards.",
            )


def outside_folders(facts: Facts) -> list[str]:
    """Return the folders outside the project that the job says it writes to."""
    project = facts.layout.project
    paths = [
        (project / value).resolve() for _, value in _named(facts) if value.startswith(("/", "../"))
    ]
    folders = [path.parent if path.is_file() or path.suffix else path for path in paths]
    return sorted(
        {
            str(folder)
            for folder in folders
            if not folder.is_relative_to(project) and folder != Path("/")
        }
    )
