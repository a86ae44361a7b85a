"""Everything that the checks read about one candidate."""

from dataclasses import dataclass, field, replace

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


RULES = 2
"""The version of the checks' rules. A stored verdict is derived again under the version that gave it."""


@dataclass(frozen=True)
class Runs:
    baseline: Audit
    perturbed: Audit
    """The baseline again, moved by the size of rounding: the measure of every tolerance."""
    candidate: Audit
    fixed_random: bool = False
    steered: bool = False
    """All three stepped with the same seeded gradients, so no error is inherited from earlier updates."""
    lifted: bool = False
    """All three computed in float32 what the job computes in 16 bits."""
    also_steered: bool = False
    """These ran freely, and steered runs judge the same passes."""

    @classmethod
    def of(cls, baseline: Audit, perturbed: Audit, candidate: Audit) -> "Runs":
        return cls(baseline, perturbed, named_like(baseline, candidate))

    @property
    def unit(self) -> float:
        return precision.FULL_PRECISION if self.lifted else precision.unit(self.baseline, self.candidate)

    @property
    def length(self) -> int:
        return min(self.baseline.length, self.perturbed.length, self.candidate.length)

    @property
    def conditions(self) -> str:
        """Return how the runs were made, as the end of a sentence."""
        named = {
            "steered to the same weights": self.steered,
            "computed in float32": self.lifted,
            "given fixed randomness": self.fixed_random,
        }
        held = [name for name, holds in named.items() if holds]
        return f", with both sides {' and '.join(held)}" if held else ""

    def first(self, updates: int) -> "Runs":
        """Return these runs as if they had stopped after so many updates."""

        def shortened(audit: Audit) -> Audit:
            no_end: dict[str, object] = {"state": {}, "epilogue": None}
            ranks = [rank.model_copy(update={"updates": rank.updates[:updates], **no_end}) for rank in audit.ranks]
            return audit.model_copy(update={"ranks": ranks})

        baseline, perturbed, candidate = map(shortened, (self.baseline, self.perturbed, self.candidate))
        return replace(self, baseline=baseline, perturbed=perturbed, candidate=candidate)


@dataclass(frozen=True)
class Case:
    real: Runs
    """As the job runs by itself."""
    terms: Terms
    fixed_random: Runs | None = None
    """The same three with their randomness fixed, when the candidate honestly uses the random stream otherwise."""
    pairs: list[Pair] = field(default_factory=list)
    rehearsals: tuple[Rehearsal, Rehearsal] | None = None
    """The baseline's and the candidate's. They are steered if `steered` is there."""
    tests: Tests | None = None
    steered: Runs | None = None
    lifted: Runs | None = None
    data_follows_weights: bool = False
    """The model chooses its own samples, as in reinforcement learning."""
    limits: tuple[str, ...] = ()
    """Why the runs could not be steered or lifted."""
    rules: int = RULES
    chosen: Runs | None = None
    """For a check that is made on each set of runs in turn."""

    @property
    def compared(self) -> Runs:
        return self.chosen or self.fixed_random or self.real

    @property
    def comparisons(self) -> list[Runs]:
        """Return each set of runs that is compared, the one with the tightest tolerances last."""
        return [runs for runs in (self.fixed_random or self.real, self.steered, self.lifted) if runs]

    @property
    def rehearsed(self) -> Runs:
        """Return the runs that were made as the rehearsals were."""
        return self.steered or self.fixed_random or self.real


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
