"""Reads the user's requests: a JSON Lines file of bodies, or of OpenAI's batch entries."""

import json
import random
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, PositiveInt, TypeAdapter, ValidationError

from outpace.errors import OutpaceError
from outpace.nesting import TOO_DEEP, shallow
from outpace.text import decoded

Body = dict[str, Any]

_MOST_BYTES = 64 << 20
_MOST_REQUESTS = 20_000
_USUAL_TOKENS = 128
_FEWEST_TO_HOLD_BACK = 6
_LIMITS = ("max_tokens", "max_completion_tokens")
_TIMES = {"timestamp": 1.0, "timestamp_ms": 0.001}
_TIME = TypeAdapter[float | datetime](
    Annotated[FiniteFloat | datetime, Field(union_mode="left_to_right")]
)
_TIME_STEP = (
    'Give each line a "timestamp" in seconds or as "2026-03-01T12:00:00.250Z", or a "timestamp_ms".'
)
_STEP = (
    "Give one request a line, such as "
    '{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}.'
)


def read(path: Path) -> list[Body]:
    return [_body(entry, where) for where, entry in _entries(path)]


def read_trace(path: Path) -> tuple[list[Body], list[float]]:
    """Return the requests in the order of their arrival, and each one's time in seconds."""
    entries = _entries(path)
    bodies = [_body(entry, where) for where, entry in entries]
    times = [_time(entry, where) for where, entry in entries]
    order = sorted(range(len(times)), key=times.__getitem__)
    return [bodies[index] for index in order], [times[index] for index in order]


def _entries(path: Path) -> list[tuple[str, Any]]:
    """Return the JSON of each line, after the words that name the line in a message."""
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        text = decoded(content)
    except (OSError, UnicodeDecodeError) as error:
        raise OutpaceError(
            f"Cannot read {path.name}: {getattr(error, 'strerror', 'it is not UTF-8')}.", _STEP
        ) from None
    lines = [line for line in text.replace("\r", "\n").split("\n") if line.strip()]
    if not lines or len(content) > _MOST_BYTES or len(lines) > _MOST_REQUESTS:
        raise OutpaceError(
            f"{path.name} must hold 1 to {_MOST_REQUESTS:,} requests, in at most 64 MiB.", _STEP
        )
    places = [f"{path.name}, request {index}" for index in range(1, len(lines) + 1)]
    return [(where, _parsed(line, where)) for where, line in zip(places, lines, strict=True)]


def _parsed(line: str, where: str) -> Any:
    try:
        return shallow(json.loads(line))
    except (ValueError, RecursionError) as error:
        why = (
            f"it is not a whole line of JSON ({error.msg})"
            if isinstance(error, json.JSONDecodeError)
            else TOO_DEEP
        )
        raise OutpaceError(f"{where}: {why}.", _STEP) from None


def _time(entry: Any, where: str) -> float:
    """Return an entry's time in seconds. A date without a zone counts as UTC."""
    fields = entry if isinstance(entry, dict) else {}
    key = next((key for key in _TIMES if fields.get(key) is not None), None)
    if key is None:
        raise OutpaceError(f"{where} has no `timestamp`.", _TIME_STEP)
    try:
        time = _TIME.validate_python(str(fields[key]))
    except ValidationError:
        raise OutpaceError(
            f"{where}: `{key}` must be a number or an ISO 8601 time, not {fields[key]!r:.40}.",
            _TIME_STEP,
        ) from None
    if isinstance(time, datetime):
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    return time * _TIMES[key]


def _body(body: Any, where: str) -> Body:
    if isinstance(body, str):
        body = {"prompt": body}
    elif isinstance(body, dict):
        body = body.get("body", body)
    if not isinstance(body, dict) or not (
        isinstance(body.get("prompt"), str) or isinstance(body.get("messages"), list)
    ):
        raise OutpaceError(f"{where} has neither `messages` nor a `prompt`.", _STEP)
    limits = {
        key: _whole(body[key], f"{where}: `{key}`") for key in _LIMITS if body.get(key) is not None
    }
    # Only greedy answers can be compared.
    kept = {
        key: value
        for key, value in body.items()
        if key not in ("n", "top_p", "top_k", *_LIMITS, *_TIMES)
    }
    return kept | (limits or {"max_tokens": _USUAL_TOKENS}) | {"temperature": 0}


def _whole(value: object, what: str) -> int:
    try:
        return TypeAdapter[int](PositiveInt).validate_python(value)
    except ValidationError:
        raise OutpaceError(
            f"{what} must be a whole number above 0, not {value!r:.40}.", _STEP
        ) from None


def held_back(number: int) -> list[int]:
    """Return the indices of the requests that no trial sees: a third, unless there are too few."""
    return (
        sorted(random.Random(0).sample(range(number), number // 3))
        if number >= _FEWEST_TO_HOLD_BACK
        else []
    )
