"""The options that say what kind of work a command is, which several commands share."""

import enum
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer

from outpace import units
from outpace.cli import common
from outpace.errors import OutpaceError

Work = dict[str, Any]
"""The section of `outpace.yaml` that the flags stand for, under its key. Empty without such flags."""


class Kind(enum.StrEnum):
    training = "training"
    serving = "serving"
    function = "function"
    metric = "metric"


def _option(kind: Any, text: str, *names: str, **more: Any) -> Any:
    return Annotated[kind | None, typer.Option(*names, help=text, **more)]


_OPTIONS = {
    "kind": _option(Kind, "What the command is.  [default: training]"),
    "objective": _option(str, "Serving: throughput, ttft or tpot. Metric: score, time or updates.", metavar="NAME"),
    "python": _option(str, "The job's interpreter, for a function, a scorer or a predictor.", metavar="PATH"),
    "requests": _option(str, "Serving: the requests, as JSON Lines.", metavar="FILE"),
    "concurrency": _option(int, "Serving: requests at once.  [default: 8]"),
    "limits": _option(list[str], "Serving: as ttft=2s, tpot=0.05s or throughput=100.", "--limit", metavar="NAME=VALUE"),
    "scorer": _option(str, "Serving: the model that tells a near-tie from a wrong answer.", metavar="MODEL"),
    "batch_invariant": _option(bool, "Serving: require identical output alone and batched.", "--batch-invariant"),
    "matches_trainer": _option(bool, "Serving: require a trainer's log-probabilities.", "--matches-trainer"),
    "inputs": _option(str, "Function: `make(seed, size)` returns the arguments.", metavar="FILE:NAME"),
    "sizes": _option(str, "Function: the sizes, as 16,1000. The largest is timed.", metavar="LIST"),
    "forward_only": _option(bool, "Function: compare no gradients.", "--forward-only"),
    "name": _option(str, "Metric: the score's name in the output.", "--metric", metavar="NAME"),
    "maximize": _option(bool, "Metric: higher is better.", "--maximize"),
    "margin": _option(float, "Metric: how much worse counts as no worse.  [default: 1% of the score]"),
    "target": _option(float, "Metric: the score that each run must reach."),
    "run_seconds": _option(str, "Metric: stop each run after this long.", "--run-time", metavar="DURATION"),
    "seeds": _option(int, "Metric: seeds for the final claim.  [default: until it is clear]"),
    "evaluator": _option(str, "Metric: a command that prints the score of what the job saved.", metavar="CMD"),
    "held_out": _option(str, "Metric: text on which Outpace measures bits per byte.", metavar="FILE"),
    "predictor": _option(str, "Metric: returns the trained model, for --held-out.", metavar="FILE:NAME"),
}
_FLAGS = {"name": "--metric", "limits": "--limit", "run_seconds": "--run-time"}


def with_work(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command all these options, and passes them on as its parameter `work`."""

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        typed = {name: value for name in _OPTIONS if (value := given.pop(name)) is not None and value is not False}
        command(**given, work=_work(typed))

    own = [parameter for name, parameter in inspect.signature(command).parameters.items() if name != "work"]
    added = [
        inspect.Parameter(n, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=a) for n, a in _OPTIONS.items()
    ]
    wrapper.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
    return wrapper


def _work(typed: dict[str, Any]) -> Work:
    if not typed or typed == {"kind": Kind.training}:
        return {}
    from pydantic import ValidationError

    from outpace.job import kinds
    from outpace.job.command import Command

    sections = {"serving": kinds.Serving, "function": kinds.Function, "metric": kinds.Metric}
    implied = "serving" if "requests" in typed else "function" if "inputs" in typed else "metric"
    kind = str(typed.pop("kind", implied))
    if kind not in sections:
        raise OutpaceError(f"{_flag(next(iter(typed)))} is not for training.", "Leave it out, or change --kind.")
    readers: dict[str, Callable[[Any], Any]] = {
        "limits": lambda entries: dict(map(_limit, entries)),
        "sizes": lambda text: [int(word) for word in text.split(",")],
        "run_seconds": units.parse_seconds,
        "evaluator": lambda text: Command.from_text(text).text(),
    }
    typed |= {name: common.parsed(_flag(name), read, typed[name]) for name, read in readers.items() if name in typed}
    usual = {"objective": "time"} if kind == "metric" and "target" in typed else {}
    usual |= {"name": "bits per byte"} if "held_out" in typed else {}
    try:
        return {kind: sections[kind].model_validate(usual | typed)}  # type: ignore[attr-defined]
    except ValidationError as error:
        problem = error.errors()[0]
        flag = _flag(str(problem["loc"][0])) if problem["loc"] else f"--kind {kind}"
        known = {"missing": f"is needed for --kind {kind}", "extra_forbidden": f"is not for --kind {kind}"}
        known["string_pattern_mismatch"] = "must be written as file.py:name"
        said = known.get(problem["type"]) or problem["msg"].removeprefix("Value error, ").replace(
            "Input should", "must"
        )
        raise OutpaceError(f"{flag} {said}.", "Correct it and try again.") from None


def _flag(name: str) -> str:
    return _FLAGS.get(name, f"--{name.replace('_', '-')}")


def _limit(entry: str) -> tuple[str, float]:
    name, _, value = entry.partition("=")
    if name == "throughput":
        return name, float(value)
    return name, float(value[:-2]) / 1000 if value.endswith("ms") else units.parse_seconds(value)
