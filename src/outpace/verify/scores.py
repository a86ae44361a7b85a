"""Is a recipe no worse, or better? Each seed gives one pair of scores, and every pair counts."""

import math
from typing import Literal

import numpy as np

from outpace.units import count
from outpace.verify import timing
from outpace.verify.case import Terms
from outpace.verify.checks import execution, workload
from outpace.verify.evidence import Record
from outpace.verify.score_types import Score
from outpace.verify.verdict import Finding, Verdict, decided, within

FEWEST_SEEDS, _USUAL_SEEDS = 6, 12
_USUAL_MARGIN = 0.01
_PERFECT = {0.0, 1.0, 100.0}


class Scored(Record):
    """One run."""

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
    name: str
    maximize: bool
    margin: float | None
    objective: Literal["score", "time", "updates"]
    has_target: bool
    seeds: int | None
    scored_by: Literal["output", "evaluator", "outpace"]


class ScoreCase(Record):
    kind: Literal["metric"] = "metric"
    terms: Terms
    rules: Rules
    pairs: list[tuple[Scored, Scored]]
    """The baseline's and the candidate's."""
    final: bool = False
    """Its seeds are fresh, so it may make a claim."""
    changes_seeding: bool = False
    gets_its_seed: bool = True

    @property
    def failure(self) -> str | None:
        return next((f"{run.failure} (seed {run.seed})" for _, run in self.pairs if run.failure), None)

    def gain(self, ours: Scored, theirs: Scored) -> float:
        return (theirs.value - ours.value) * (1 if self.rules.maximize else -1)

    def ratio(self, ours: Scored, theirs: Scored) -> float:
        if self.rules.objective == "updates":
            return max(ours.updates, 1) / max(theirs.updates, 1)
        return ours.seconds / theirs.seconds

    @property
    def _is_sound(self) -> bool:
        return self.final and not self.failure and all(math.isfinite(run.value) for pair in self.pairs for run in pair)

    @property
    def speedup(self) -> timing.Speedup | None:
        if self.rules.objective == "score" or not self._is_sound:
            return None
        return timing.interval([self.ratio(*pair) for pair in self.pairs], self.rules.seeds)

    @property
    def score(self) -> Score | None:
        if not self._is_sound or len(self.pairs) < (self.rules.seeds or FEWEST_SEEDS) or self._races:
            return None
        used = self.pairs[: self.rules.seeds or max(look for look in timing.LOOKS if look <= len(self.pairs))]
        found = timing.mean_interval([self.gain(*pair) for pair in used], self.rules.seeds)
        assert found is not None
        ours, theirs = (float(np.mean([pair[side].value for pair in used])) for side in (0, 1))
        margin = _USUAL_MARGIN * abs(ours) if self.rules.margin is None else self.rules.margin
        numbers = dict(zip(("gain", "low", "high"), found, strict=True))
        return Score(name=self.rules.name, baseline=ours, candidate=theirs, margin=margin, seeds=len(used), **numbers)

    @property
    def _races(self) -> bool:
        """Runs that stop at a target all have about that score."""
        return self.rules.has_target and self.rules.objective != "score"

    @property
    def is_settled(self) -> bool:
        seeds, score = len(self.pairs), self.score
        if self.pairs and (not self._is_sound or self._target().status == "fail" or self._causal().status == "fail"):
            return True
        if self.rules.seeds or seeds < FEWEST_SEEDS or seeds not in timing.LOOKS or seeds == max(timing.LOOKS):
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
            self.failure, f"ran with {count(len(self.pairs), 'seed')}", findings, "quality", self.terms.waived
        )

    def _finite(self) -> Finding:
        if bad := next((run for _, run in self.pairs if not math.isfinite(run.value)), None):
            return Finding("fail", f"with seed {bad.seed}, {self.rules.name} is {bad.value}")
        return Finding("pass", "every score is finite")

    def _seeds(self) -> Finding:
        if self.changes_seeding:
            return Finding("fail", "the patch changes how the job is seeded, and luck is no gain")
        ours, theirs = ({pair[side].value for pair in self.pairs} for side in (0, 1))
        constant = len(theirs) == 1 and len(self.pairs) >= 3 and not self._races
        if constant and len(ours) > 1 and not theirs <= _PERFECT:
            return Finding("fail", "the candidate has one score for every seed, so it ignores its seed")
        if constant and len(ours) == 1 and ours != theirs and not self.gets_its_seed:
            return Finding("unchecked", "each side has one score for every seed, which may be luck: pass it `{seed}`")
        return Finding("pass", "every seed counts" + ", and none was used before" * self.final)

    def _causal(self) -> Finding:
        if self.rules.scored_by != "outpace":
            return Finding("not_applicable", "Outpace does not call the model itself")
        if leak := next((run.leak for _, run in self.pairs if run.leak), None):
            return Finding("fail", f"the model sees future tokens: {leak}")
        return Finding("pass", "no prediction changes with later bytes")

    def _evaluator(self) -> Finding:
        if self.rules.scored_by == "output":
            return Finding("unchecked", "the score is what the job printed; name an --evaluator", required=False)
        return Finding("pass", "the score comes from an evaluator in a workspace of its own")

    def _target(self) -> Finding:
        if not self.rules.has_target:
            return Finding("not_applicable", "no target was set")
        if missed := next((run for _, run in self.pairs if not run.reached), None):
            return Finding("fail", f"with seed {missed.seed} it ends at {missed.value:.5g}, short of the target")
        return Finding("pass", "every run reaches the target")

    def _no_worse(self) -> Finding:
        score = self.score
        if self._races or not self.final:
            return Finding("not_applicable", "the target decides" if self._races else "only fresh seeds decide")
        if score is None:
            return Finding("unchecked", f"the time ran out after {count(len(self.pairs), 'seed')}")
        change = (
            f"{score.name} is {score.candidate:.5g} against {score.baseline:.5g}: a gain of {score.low:+.3g} to "
            f"{score.high:+.3g} over {score.seeds} seeds, where {-score.margin:+.3g} counts as no worse"
        )
        if score.standing == "inconclusive":
            return Finding("unchecked", change)
        return Finding("fail" if score.standing == "worse" else "pass", change)

    def _level(self) -> Finding:
        if within("quality", self.terms.allow):
            return Finding("pass", "the recipe may change")
        return Finding("fail", "a score shows no stricter level than `quality`, which `--allow` rules out")
