"""Durations and sizes, as people write and read them."""

import re

_SECONDS = {"": 1, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_NUMBER = r"(\d+(?:\.\d+)?)\s*"


def parse_seconds(text: str) -> float:
    cleaned = text.strip().lower()
    parts = re.findall(_NUMBER + "([a-z]*)", cleaned)
    well_formed = re.fullmatch(r"(?:\d+(?:\.\d+)?\s*[a-z]+\s*)+|\d+(?:\.\d+)?", cleaned)
    if well_formed and all(unit in _SECONDS for _, unit in parts):
        seconds = sum(float(number) * _SECONDS[unit] for number, unit in parts)
        if seconds > 0:
            return seconds
    raise ValueError(f"must be a duration such as 90s, 30m or 1h30m, not {text!r}")


def parse_bytes(text: str) -> int:
    match = re.fullmatch(_NUMBER + r"([kmgt])(i?b?)", text.strip().lower())
    if not match or not float(match[1]):
        raise ValueError(f"must be a size such as 512MiB or 60GB, not {text!r}")
    base = 1000 if match[3] == "b" else 1024
    return int(float(match[1]) * base ** ("kmgt".index(match[2]) + 1))


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.1f} ms" if seconds < 0.01 else f"{seconds * 1000:.0f} ms"
    if seconds < 59.5:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def durations(first: float, second: float) -> tuple[str, str]:
    """Format both as `duration` does, but with three digits where two would hide the difference."""
    if duration(first) != duration(second) or max(first, second) >= 59.5:
        return duration(first), duration(second)
    in_seconds = max(first, second) >= 0.1
    scale = 1 if in_seconds else 1000
    unit = "s" if in_seconds else "ms"
    return f"{first * scale:#.3g} {unit}", f"{second * scale:#.3g} {unit}"


def size(count_bytes: float) -> str:
    if count_bytes >= 2**30:
        return f"{count_bytes / 2**30:.2f} GiB"
    if 2**10 <= count_bytes < 2**20:
        return f"{count_bytes / 2**10:.0f} KiB"
    if 0 < count_bytes < 2**10:
        return count(round(count_bytes), "byte")
    return f"{count_bytes / 2**20:.0f} MiB"


def count(number: int, noun: str) -> str:
    """Return the number with its noun, as in "1 update" or "1,000 updates"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
