"""`--kind` and the flags of every kind of work, which several commands share."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from outpace.cli import common
from outpace.errors import OutpaceError
from outpace.workloads import kinds, metric
from outpace.workloads.kind import Flag

if TYPE_CHECKING:
    from pydantic import ValidationError

Work = dict[str, Any]
"""The section of `outpace.yaml` that the flags give, under its kind's name. Empty without any."""


def _flags() -> dict[str, Flag]:
    names = "|".join(kind.name for kind in kinds.KINDS)
    which = Flag(
        "kind", str, "What the command is.  [default: training or inference]", f"[{names}]"
    )
    return {"kind": which} | {flag.key: flag for kind in kinds.KINDS for flag in kind.flags}


def _parameter(flag: Flag) -> inspect.Parameter:
    option = typer.Option(flag.spelling, help=flag.help, metavar=flag.metavar)
    annotation = Annotated[flag.value_type | None, option]  # type: ignore[name-defined]
    return inspect.Parameter(
        flag.key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def with_work(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command all these flags, and pass them on as its parameter `work`."""
    flags = _flags()

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        values = {key: given.pop(key) for key in flags}
        typed = {
            key: value for key, value in values.items() if value is not None and value is not False
        }
        command(**given, work=_work(typed, flags))

    own = [
        parameter
        for name, parameter in inspect.signature(command).parameters.items()
        if name != "work"
    ]
    parameters = [*own, *map(_parameter, flags.values())]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _work(typed: dict[str, Any], flags: dict[str, Flag]) -> Work:
    if not typed:
        return {}
    if typed == {"kind": "training"}:
        return {"training": {}}
    from pydantic import ValidationError

    implied = next((kind for kind in kinds.KINDS if kind.implied_by in typed), metric.KIND)
    kind = kinds.named(typed.pop("kind", implied.name))
    for key, value in typed.items():
        flag = flags[key]
        if flag not in kind.flags:
            raise OutpaceError(
                f"{flag.spelling} is not for --kind {kind.name}.", "Leave it out, or change --kind."
            )
        if flag.parse:
            typed[key] = common.parsed(flag.spelling, flag.parse, value)
    try:
        return {kind.name: kind.load().section_type.model_validate(kind.defaults(typed) | typed)}
    except ValidationError as error:
        raise OutpaceError(
            _explained(error, kind.name, flags), "Correct it and try again."
        ) from None


def _explained(error: "ValidationError", kind: str, flags: dict[str, Flag]) -> str:
    problem = error.errors()[0]
    subject = flags[str(problem["loc"][0])].spelling if problem["loc"] else f"--kind {kind}"
    known = {
        "missing": f"is needed for --kind {kind}",
        "string_pattern_mismatch": "must be written as file.py:name",
    }
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return f"{subject} {known.get(problem['type'], message)}."
