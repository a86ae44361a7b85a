"""Reads and writes `outpace.yaml`."""

import difflib
import io
import json
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from outpace.errors import OutpaceError
from outpace.job.kinds import Function, Metric, Serving
from outpace.job.spec import FORMAT, Job, Locked, Setting
from outpace.nesting import load_yaml
from outpace.text import decoded

NAME = "outpace.yaml"
_MOST_BYTES = 1 << 20
_NEXT_STEP = f"Correct {NAME}, or write a new one with `outpace init --force -- COMMAND`."
_COMMENTS = {
    "settings": (
        "What the search may change. Remove any, or add your own:\n"
        "#   name: {flag: --name, values: [1, 2]}    or {env: NAME, ...}"
        "    or {file: a.yaml, key: b.c, ...}"
    ),
    "unreachable": (
        "The job has these settings too, "
        "but no change of the command or its wrappers would reach them."
    ),
    "launch_line": "The line that starts the job. The nearest is taken, if the file has changed.",
    "editable": "Source files that a code patch may change.",
    "locked": (
        "No setting may change these. "
        "The checks hold model, data, global batch and optimizer rule fixed."
    ),
    "resume": "Added to the command, this makes the job resume from its latest checkpoint.",
    "outputs": "Folders outside this one that the job writes to. Trials leave them as they are.",
}


def of_project(project: Path) -> Job:
    """Read the project's `outpace.yaml`, or return an empty job if it has none."""
    return read(project / NAME) if (project / NAME).exists() else Job()


def read(path: Path) -> Job:
    data = _load(path)
    if not isinstance(data, dict):
        raise OutpaceError(f"{NAME} must hold keys such as `command` and `settings`.", _NEXT_STEP)
    if type(data.get("format")) is int and data["format"] > FORMAT:
        raise OutpaceError(
            f"{NAME} has format {data['format']}, and this Outpace reads up to {FORMAT}.",
            "Upgrade Outpace.",
        )
    try:
        # A key whose entries are all commented out reads as null.
        return Job.model_validate({key: value for key, value in data.items() if value is not None})
    except ValidationError as error:
        problems = "; ".join(_explain(problem) for problem in error.errors()[:3])
        raise OutpaceError(f"{NAME}: {problems}.", _NEXT_STEP) from None


def _load(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        if len(content) > _MOST_BYTES:
            raise OutpaceError(f"{NAME} is larger than 1 MiB.", _NEXT_STEP)
        # No-break spaces come with text that was copied from a web page.
        data = load_yaml(decoded(content).replace("\xa0", " "))
        return {} if data is None else data
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise OutpaceError(
            f"{NAME}, line {line}: the text is not UTF-8.", "Save the file as UTF-8."
        ) from None
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        raise OutpaceError(
            f"{NAME}{where}: {getattr(error, 'problem', error)}.", _NEXT_STEP
        ) from None
    except (OSError, ValueError) as error:
        raise OutpaceError(f"{NAME} cannot be read: {error}.", _NEXT_STEP) from None


def _explain(problem: ErrorDetails) -> str:
    where = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        sections = {"locked": Locked, "serving": Serving, "function": Function, "metric": Metric}
        holder: Any = (
            Job if len(problem["loc"]) == 1 else sections.get(str(problem["loc"][0]), Setting)
        )
        known = list(holder.model_fields)
        near = difflib.get_close_matches(str(problem["loc"][-1]).lower(), known, n=1)
        hint = f"did you mean `{near[0]}`?" if near else "known: " + ", ".join(known)
        return f"unknown key `{where}` ({hint})"
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    message = message.partition(" or instance of")[0]
    given = problem["input"]
    received = (
        "" if isinstance(given, dict | list) or repr(given) in message else f", not {given!r:.60}"
    )
    return f"`{where}` {message}{received}" if where else message


def text(job: Job) -> str:
    """Return the job as the text of `outpace.yaml`, with comments and without default values."""
    lines = [f"format: {FORMAT}", f"command: {_flow(job.command)}"]
    for key, value in job.model_dump(exclude={"format", "command"}, exclude_defaults=True).items():
        lines += ["", f"# {_COMMENTS[key]}"] if key in _COMMENTS else [""]
        if isinstance(value, dict):
            lines += [
                f"{key}:",
                *(f"  {_flow(name)}: {_flow(entry)}" for name, entry in value.items()),
            ]
        else:
            lines.append(f"{key}: {_flow(value)}")
    return "\n".join(lines) + "\n"


def _flow(value: Any) -> str:
    """Return a value as YAML in flow style, on one line."""
    if isinstance(value, str) and "\n" in value:
        return json.dumps(value)
    yaml = YAML()
    stream = io.StringIO()
    yaml.default_flow_style = True
    yaml.width = 1 << 20
    yaml.dump(value, stream)
    return stream.getvalue().removesuffix("...\n").strip()
