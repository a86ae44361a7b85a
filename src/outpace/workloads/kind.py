"""How a kind of work is declared.

A declaration imports nothing heavy, since `--help` reads it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from outpace.workloads.workload import Workload


@dataclass(frozen=True)
class Flag:
    """A command-line flag for one key of the kind's section in `outpace.yaml`."""

    key: str
    value_type: Any
    help: str
    metavar: str | None = None
    name: str = ""
    """The flag as it is typed. By default it is the key, with dashes."""
    parse: Callable[[Any], Any] | None = None
    """Turns what was typed into the key's value, or raises ValueError."""

    @property
    def spelling(self) -> str:
        return self.name or f"--{self.key.replace('_', '-')}"


@dataclass(frozen=True)
class Kind:
    name: str
    """The value of `--kind`. Journals hold it, so it never changes."""
    load: Callable[[], type["Workload"]]
    """Imports the class that runs and judges this kind of work."""
    flags: tuple[Flag, ...] = ()
    implied_by: str = ""
    """The key of a flag that makes `--kind` needless."""
    defaults: Callable[[dict[str, Any]], dict[str, Any]] = lambda typed: {}
    """Returns the values that follow from the flags that were typed."""


# Kinds that share a key must share its flag.
PYTHON = Flag(
    "python", str, "The job's interpreter, for a function, a scorer or a predictor.", "PATH"
)
OBJECTIVE = Flag(
    "objective",
    str,
    "Serving: throughput, ttft, tpot, or as ttft_p99. Metric: score, time or updates.",
    "NAME",
)
