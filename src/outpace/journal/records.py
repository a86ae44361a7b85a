"""What the stages keep in the journal. Old journals must open, so fields are only added, with defaults."""

from typing import Literal

from pydantic import BaseModel

from outpace.job.spec import Choice, Job, Value
from outpace.search.findings import Findings
from outpace.search.results import Fate
from outpace.verify.evidence import Machine
from outpace.verify.timing import Speed, Speedup
from outpace.verify.verdict import Check, Level, Result


def label(settings: Choice, between: str = ", ") -> str:
    return between.join(f"{name}={value}" if len(str(value)) < 24 else name for name, value in settings.items())


class Options(BaseModel):
    allow: Level = "rounding"
    memory_cap_bytes: int | None = None
    waived: list[str] = []
    trials: int = 16
    run_length: int | None = None
    steps: int | None = None

    @property
    def terms(self) -> str:
        return " ".join(map(str, [self.memory_cap_bytes, self.allow, *sorted(self.waived)]))


class Setup(BaseModel):
    job: Job
    options: Options
    isolation: str
    outpace_version: str
    sources: dict[str, str]
    """The SHA-256 of each source and config file, when the run began."""


class Cost(BaseModel):
    purpose: str
    seconds: float
    failed: bool = False


class Trial(BaseModel):
    number: int
    settings: Choice
    status: Literal["kept", "no_gain", "different", "unproven", "failed"]
    speedup: float | None = None
    """From one short pair: good for choosing, not for claiming."""
    peak_bytes: int | None = None
    seconds: float = 0.0
    detail: str = ""
    reason: str = ""
    """Why the search chose it."""
    fate: Fate = "ran"
    cause: str | None = None
    """Of a crash, as `outpace triage` names it."""
    needed_bytes: int | None = None
    terms: str = ""
    """The cap, level and waivers that it was judged under."""
    verified: bool = False
    """Its numbers were compared with the baseline's, by its light fingerprints or by an audit."""

    @property
    def label(self) -> str:
        return label(self.settings)

    @property
    def summary(self) -> str:
        speed = f"{self.speedup:.2f}x, " if self.speedup else ""
        return f"{speed}{self.status.replace('_', ' ')}" + (f" ({self.detail})" if self.detail else "")


class Change(BaseModel):
    kind: Literal["setting", "patch"] = "setting"
    name: str
    passed_as: str = ""
    file: str | None = None
    before: Value | None = None
    after: Value | None = None
    gain: float | None = None
    """The speed model's estimate of its speedup with the other changes in place, and a 95% interval."""
    gain_low: float | None = None
    gain_high: float | None = None


class Measurement(BaseModel):
    """Each pair of numbers is the baseline's and the candidate's."""

    pair_speedups: list[float]
    window_updates: int
    interleaved: bool
    update_seconds: tuple[float, float]
    startup_seconds: tuple[float, float]
    first_startup_seconds: float | None = None
    """The candidate's slowest start, which filled its compile caches."""
    peak_bytes: tuple[int, int]
    phase_shares: tuple[dict[str, float], dict[str, float]]
    break_even_updates: int | None = None


class Outcome(BaseModel):
    result: Result
    level: Level | None = None
    speed: Speed | None = None
    speedup: Speedup | None = None
    checks: list[Check] = []
    changes: list[Change] = []
    command: str
    patch: str = ""
    files: dict[str, str] = {}
    """The SHA-256 of each file as the patch leaves it."""
    measurement: Measurement | None = None
    machine: Machine | None = None
    findings: Findings | None = None
    notes: list[str] = []
    complete: bool = True
    """False when the time ran out, so that `--resume` has more to do."""
