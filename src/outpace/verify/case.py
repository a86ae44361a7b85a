"""Everything that the checks read about one candidate."""

from dataclasses import dataclass, field

from pydantic import BaseModel

from outpace.verify.evidence import Audit, Pair
from outpace.verify.verdict import Level


class Terms(BaseModel):
    """What the user allows, and what the change is known to touch."""

    allow: Level = "rounding"
    memory_cap_bytes: int | None = None
    waived: list[str] = []
    changed_files: list[str] = []
    changed_locked_files: list[str] = []


@dataclass(frozen=True)
class Runs:
    baseline: Audit
    perturbed: Audit
    """The baseline again, with its weights moved by the size of rounding: the measure of every tolerance."""
    candidate: Audit

    @property
    def length(self) -> int:
        return min(self.baseline.length, self.perturbed.length, self.candidate.length)


@dataclass(frozen=True)
class Case:
    real: Runs
    terms: Terms
    fixed_dropout: Runs | None = None
    """The same three without random masks, when the candidate honestly draws other ones."""
    pairs: list[Pair] = field(default_factory=list)

    @property
    def compared(self) -> Runs:
        return self.fixed_dropout or self.real
