"""What a proposer hands to the engine."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Protocol

from outpace.job.spec import Choice
from outpace.journal.records import Offer
from outpace.patches.models.model import Model


class Repeats(Protocol):
    """Decides how often a candidate is measured, and whether it is a gain.

    A proposer that builds on its winners must tell a gain from noise before the confirmation.
    """

    def wants_another(self, speedups: list[float]) -> bool: ...

    def is_a_gain(self, speedups: list[float]) -> bool: ...


@dataclass(frozen=True)
class WrittenPatch:
    """A candidate's new patch that a model or an agent wrote, and how it is reviewed."""

    offer: Offer
    reviewer: Model | None
    base_speedup: float
    """The speedup of the changes that the patch is tried on top of."""
    direction: str = ""
    """What the patch was meant to do."""
    notes: Callable[[], list[str]] = list
    """Returns the user's notes for the reviewer, which may arrive during the trial."""


@dataclass(frozen=True)
class Candidate:
    choice: Choice
    reason: str
    """Why it was proposed."""
    lead: float
    """The speedup to beat."""
    deadline: float
    """When its screening must end."""
    audit_deadline: float = math.inf
    """When its audits must end, so that an earlier trial's gain can still be confirmed."""
    always_audit: bool = False
    """Whether to audit it even if it cannot win or its sampled values are already known."""
    new: Collection[str] | None = None
    """The changes that it adds to an earlier candidate.

    An earlier patch that they leave unused is taken out.
    """
    repeats: Repeats | None = None
    written: WrittenPatch | None = None
