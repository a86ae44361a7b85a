"""Reads the user's requests: a JSON Lines file of bodies, or of OpenAI's batch entries."""

import json
import random
from pathlib import Path
from typing import Any

from pydantic import PositiveInt, TypeAdapter, ValidationError

from outpace.errors import OutpaceError
from outpace.nesting import TOO_DEEP, shallow
from outpace.text import decoded

Body = dict[str, Any]

_MOST_BYTES = 64 << 20
_MOST_REQUESTS = 20_000
_USUAL_TOKENS = 128
_FEWEST_TO_HOLD_BACK = 6
_LIMITS = ("max_tokens", "max_completion_tokens")
_STEP = (
    "Give one request a line, such as "
    '{"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 32}.'
)


def read(path: Path) -> list[Body]:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        text = decoded(content)
    except (OSError, UnicodeDecodeError) as error:
        raise OutpaceError(
            f"Cannot read {path.name}: {getattr(error, 'strerror', 'it is not UTF-8')}.", _STEP
        ) from None
    lines = [
        (number, line)
        for number, line in enumerate(text.replace("\r", "\n").split("\n"), 1)
        if line.strip()
    ]
    if not lines or len(content) > _MOST_BYTES or len(lines) > _MOST_REQUESTS:
        raise OutpaceError(
            f"{path.name} must hold 1 to {_MOST_REQUESTS:,} requests, in at most 64 MiB.", _STEP
        )
    return [
        _body(line, f"{path.name}, request {index}") for index, (_, line) in enumerate(lines, 1)
    ]


def _body(line: str, where: str) -> Body:
    try:
        body = shallow(json.loads(line))
    except (ValueError, RecursionError) as error:
        why = (
            f"it is not a whole line of JSON ({error.msg})"
            if isinstance(error, json.JSONDecodeError)
            else TOO_DEEP
        )
        raise OutpaceError(f"{where}: {why}.", _STEP) from None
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
        key: value for key, value in body.items() if key not in ("n", "top_p", "top_k", *_LIMITS)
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
