"""Everything that the checks read about one candidate."""

from dataclasses import dataclass, field

from pydantic import BaseModel

from outpace.verify import precision
from outpace.verify.evidence import Audit, Pair, Rehearsal, Tests
from outpace.verify.verdict import Level


class Terms(BaseModel):
    """What the user allows, and what the change is known to touch."""

    allow: Level = "rounding"
    memory_cap_bytes: int | None = None
    waived: list[str] = []
    baseline_files: list[str] = []
    candidate_files: list[str] = []
    """What each side has in place of the work tree's files."""
    changed_locked_files: list[str] = []
    touches_evaluation: bool = False
    touches_checkpoints: bool = False
    has_tests: bool = False


@dataclass(frozen=True)
class Runs:
    baseline: Audit
    perturbed: Audit
    """The baseline again, with its weights moved by the size of rounding: the measure of every tolerance."""
    candidate: Audit

    @classmethod
    def of(cls, baseline: Audit, perturbed: Audit, candidate: Audit) -> "Runs":
        return cls(baseline, perturbed, named_like(baseline, candidate))

    @property
    def unit(self) -> float:
        return precision.unit(self.baseline, self.candidate)

    @property
    def length(self) -> int:
        return min(self.baseline.length, self.perturbed.length, self.candidate.length)


@dataclass(frozen=True)
class Case:
    real: Runs
    terms: Terms
    fixed_random: Runs | None = None
    """The same three with their randomness fixed, when the candidate honestly uses the random stream otherwise."""
    pairs: list[Pair] = field(default_factory=list)
    rehearsals: tuple[Rehearsal, Rehearsal] | None = None
    """The baseline's and the candidate's."""
    tests: Tests | None = None

    @property
    def compared(self) -> Runs:
        return self.fixed_random or self.real


def named_like(baseline: Audit, candidate: Audit) -> Audit:
    """Wrapping a module renames its parameters. The same shapes in the same order are the same parameters."""
    if not candidate.ranks or not baseline.ranks:
        return candidate
    ours, theirs = baseline.ranks[0].parameters, candidate.ranks[0].parameters
    if ours.keys() == theirs.keys() or [p.shape for p in ours.values()] != [p.shape for p in theirs.values()]:
        return candidate
    names = dict(zip(theirs, ours, strict=True))

    def renamed(record: BaseModel, *fields: str) -> dict[str, object]:
        return {key: {names.get(name, name): value for name, value in getattr(record, key).items()} for key in fields}

    ranks = []
    for rank in candidate.ranks:
        updates = [u.model_copy(update=renamed(u, "gradients", "weights", "initial")) for u in rank.updates]
        ranks.append(rank.model_copy(update={**renamed(rank, "parameters"), "updates": updates}))
    return candidate.model_copy(update={"ranks": ranks})
