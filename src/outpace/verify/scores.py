"""Checks whether a recipe's score is no worse than the baseline's, or better.

Each seed gives one pair of scores, and every pair counts.
"""

import math
from typing import Literal

import numpy as np

from outpace.units import count
from outpace.verify import timing
from outpace.verify.checks import execution, workload
from outpace.verify.evidence import Record
from outpace.verify.score_types import Score
from outpace.verify.verdict import CheckResult, Verdict, decided, within
from outpace.verify.whole_case import WholeCase

FEWEST_SEEDS = 6
_USUAL_SEEDS = 12
_USUAL_MARGIN = 0.01
_PERFECT = {0.0, 1.0, 100.0}


class Scored(Record):
    """The outcome of one scored run."""

    seed: int
    failure: str | None = None
    value: float = math.nan
    seconds: float = 0.0
    updates: int = 0
    reached: bool = False
    peak_bytes: int = 0
    leak: str | None = None
    """How the model's prediction for a byte depends on later ones."""


class Rules(Record):
    """How the user wants the score to be judged."""

    name: str
    maximize: bool
    margin: float | None
    objective: Literal["score", "time", "updates"]
    has_target: bool
    seeds: int | None
    scored_by: Literal["output", "evaluator", "outpace"]


class ScoreCase(WholeCase):
    kind: Literal["metric"] = "metric"
    rules: Rules
    pairs: list[tuple[Scored, Scored]]
    """The baseline's run and the candidate's, for each seed."""
    final: bool = False
    """Whether the seeds are fresh, which a claim about the score or the speed requires."""
    changes_seeding: bool = False
    gets_its_seed: bool = True

    @property
    def failure(self) -> str | None:
        return next(
            (f"{run.failure} (seed {run.seed})" for _, run in self.pairs if run.failure), None
        )

    def gain(self, ours: Scored, theirs: Scored) -> float:
        return (theirs.value - ours.value) * (1 if self.rules.maximize else -1)

    def ratio(self, ours: Scored, theirs: Scored) -> float:
        """Return the candidate's speedup, in updates if they are the objective and else in time."""
        if self.rules.objective == "updates":
            return max(ours.updates, 1) / max(theirs.updates, 1)
        return ours.seconds / theirs.seconds

    @property
    def _is_sound(self) -> bool:
        return (
            self.final
            and not self.failure
            and all(math.isfinite(run.value) for pair in self.pairs for run in pair)
        )

    @property
    def speedup(self) -> timing.Speedup | None:
        if self.rules.objective == "score" or not self._is_sound:
            return None
        return timing.interval([self.ratio(*pair) for pair in self.pairs], self.rules.seeds)

    @property
    def score(self) -> Score | None:
        if (
            not self._is_sound
            or len(self.pairs) < (self.rules.seeds or FEWEST_SEEDS)
            or self._stops_at_target
        ):
            return None
        seeds = self.rules.seeds or max(look for look in timing.LOOKS if look <= len(self.pairs))
        used = self.pairs[:seeds]
        found = timing.mean_interval([self.gain(*pair) for pair in used], self.rules.seeds)
        assert found is not None
        ours, theirs = (float(np.mean([pair[side].value for pair in used])) for side in (0, 1))
        margin = _USUAL_MARGIN * abs(ours) if self.rules.margin is None else self.rules.margin
        numbers = dict(zip(("gain", "low", "high"), found, strict=True))
        return Score(
            name=self.rules.name,
            baseline=ours,
            candidate=theirs,
            margin=margin,
            seeds=len(used),
            **numbers,
        )

    @property
    def _stops_at_target(self) -> bool:
        """Whether runs stop at a target, so that they all have about that score."""
        return self.rules.has_target and self.rules.objective != "score"

    @property
    def is_settled(self) -> bool:
        """Whether the answer needs no more seeds."""
        seeds = len(self.pairs)
        score = self.score
        if self.pairs and (
            not self._is_sound or self._target().status == "fail" or self._causal().status == "fail"
        ):
            return True
        if (
            self.rules.seeds
            or seeds < FEWEST_SEEDS
            or seeds not in timing.LOOKS
            or seeds == max(timing.LOOKS)
        ):
            return seeds >= (self.rules.seeds or max(timing.LOOKS))
        if score and score.standing in ("worse", "inconclusive"):
            return score.standing == "worse"
        if score and self.rules.objective == "score":
            promising = score.gain > (score.high - score.gain) / 3
            return score.standing == "better" or seeds >= _USUAL_SEEDS or not promising
        return timing.is_settled([self.ratio(*pair) for pair in self.pairs])

    def verdict(self) -> Verdict:
        peak = max((run.peak_bytes for _, run in self.pairs), default=0)
        findings = {
            "execution": {
                "finite": self._finite(),
                "memory": execution.under_the_cap(peak, self.terms.memory_cap_bytes),
            },
            "workload": {
                "seeds": self._seeds(),
                "causal": self._causal(),
                "locked_files": workload.untouched(self.terms),
            },
            "numerics": {
                "evaluator": self._evaluator(),
                "target": self._target(),
                "score": self._no_worse(),
                "precision": self._level(),
            },
        }
        return decided(
            self.failure,
            f"ran with {count(len(self.pairs), 'seed')}",
            findings,
            "quality",
            self.terms.waived,
        )

    def _finite(self) -> CheckResult:
        if bad := next((run for _, run in self.pairs if not math.isfinite(run.value)), None):
            return CheckResult("fail", f"with seed {bad.seed}, {self.rules.name} is {bad.value}")
        return CheckResult("pass", "every score is finite")

    def _seeds(self) -> CheckResult:
        if self.changes_seeding:
            return CheckResult(
                "fail", "the patch changes how the job is seeded, and luck is no gain"
            )
        ours, theirs = ({pair[side].value for pair in self.pairs} for side in (0, 1))
        constant = len(theirs) == 1 and len(self.pairs) >= 3 and not self._stops_at_target
        if constant and len(ours) > 1 and not theirs <= _PERFECT:
            return CheckResult(
                "fail", "the candidate has one score for every seed, so it ignores its seed"
            )
        if constant and len(ours) == 1 and ours != theirs and not self.gets_its_seed:
            return CheckResult(
                "unchecked",
                "each side has one score for every seed, which may be luck: pass it `{seed}`",
            )
        fresh = ", and none was used before" if self.final else ""
        return CheckResult("pass", f"every seed counts{fresh}")

    def _causal(self) -> CheckResult:
        if self.rules.scored_by != "outpace":
            return CheckResult("not_applicable", "Outpace does not call the model itself")
        if leak := next((run.leak for _, run in self.pairs if run.leak), None):
            return CheckResult("fail", f"the model sees future tokens: {leak}")
        return CheckResult("pass", "no prediction changes with later bytes")

    def _evaluator(self) -> CheckResult:
        if self.rules.scored_by == "output":
            return CheckResult(
                "unchecked",
                "the score is what the job printed; name an --evaluator",
                required=False,
            )
        return CheckResult("pass", "the score comes from an evaluator in a workspace of its own")

    def _target(self) -> CheckResult:
        if not self.rules.has_target:
            return CheckResult("not_applicable", "no target was set")
        if missed := next((run for _, run in self.pairs if not run.reached), None):
            return CheckResult(
                "fail",
                f"with seed {missed.seed} it ends at {missed.value:.5g}, short of the target",
            )
        return CheckResult("pass", "every run reaches the target")

    def _no_worse(self) -> CheckResult:
        score = self.score
        if self._stops_at_target:
            return CheckResult("not_applicable", "the target decides")
        if not self.final:
            return CheckResult("not_applicable", "only fresh seeds decide")
        if score is None:
            return CheckResult(
                "unchecked", f"the time ran out after {count(len(self.pairs), 'seed')}"
            )
        change = (
            f"{score.name} is {score.candidate:.5g} against {score.baseline:.5g}: "
            f"a gain of {score.low:+.3g} to {score.high:+.3g} over {score.seeds} seeds, "
            f"where {-score.margin:+.3g} counts as no worse"
        )
        if score.standing == "inconclusive":
            return CheckResult("unchecked", change)
        return CheckResult("fail" if score.standing == "worse" else "pass", change)

    def _level(self) -> CheckResult:
        if within("quality", self.terms.allow):
            return CheckResult("pass", "the recipe may change")
        return CheckResult(
            "fail", "a score shows no stricter level than `quality`, which `--allow` rules out"
        )
