"""A recipe under judgement. The search has a few seeds of its own, and a final claim has others."""

import math
import re
import secrets
import statistics
from collections import Counter
from dataclasses import replace

from outpace.diagnose.diagnosis import Diagnosis
from outpace.errors import JobError
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.journal.records import Measurement, Options
from outpace.run.failure import LaunchFailed
from outpace.units import duration
from outpace.verify.evidence import Machine, Record
from outpace.verify.scores import FEWEST_SEEDS, Rules, ScoreCase, Scored
from outpace.verify.verdict import Verdict
from outpace.workloads import pairing
from outpace.workloads.context import Context
from outpace.workloads.metric.runs import Runs, evaluators_files
from outpace.workloads.rulings import rule
from outpace.workloads.seam import Confirmation, Screening, Workload
from outpace.workloads.training import touches

_SEARCH_SEEDS = 3
_A_DEVIATION, _MOST_DEVIATIONS = 0.04, 50
"""The search thinks in speedups. It is told that a gain of one deviation between seeds is 4%."""
_SEEDING = re.compile(r"seed|Generator\(|RandomState|default_rng", re.IGNORECASE)


class _Seeds(Record):
    first: int


class _Pair(Record):
    baseline: Scored
    candidate: Scored
    candidate_first: bool


class MetricWork(Workload):
    def __init__(self, context: Context, job: Job, baseline: Variant, options: Options) -> None:
        super().__init__(context, job, baseline, options)
        assert job.metric is not None
        self._wanted, self._runs = job.metric, Runs(context, job, job.metric)
        self._screened: Counter[str] = Counter()
        by = "outpace" if job.metric.held_out else "evaluator" if job.metric.evaluator else "output"
        stated = job.metric.model_dump(include={"name", "maximize", "margin", "objective", "seeds"})
        self._rules = Rules.model_validate({**stated, "has_target": job.metric.target is not None, "scored_by": by})

    def _seed(self, whose: str, index: int) -> int:
        """Drawn for this run, and for each finalist afresh."""
        if not self._context.run.get("seeds", _Seeds, whose):
            self._context.run.put("seeds", _Seeds(first=1000 * (1 + secrets.randbelow(2_000_000))), whose)
        return self._context.run.require("seeds", _Seeds, whose).first + index

    def _of_the_baseline(self, seed: int, sealed: bool = False) -> Scored:
        found = self._runs.run(replace(self._baseline, sealed=sealed), seed)
        if not math.isfinite(found.value) or found.leak:
            problem = f"its model sees future tokens: {found.leak}" if found.leak else f"its score is {found.value}"
            raise JobError(f"The baseline cannot be judged against: {problem}.", "Mend that first.")
        if self._rules.has_target and not found.reached:
            raise JobError(f"With seed {seed} the baseline ends at {found.value:.5g}, short of the target.", "Ease it.")
        return found

    def _of_the_candidate(self, candidate: Variant, seed: int) -> Scored:
        try:
            return self._runs.run(candidate, seed)
        except LaunchFailed as failure:
            if not failure.is_the_variants:
                raise
            return Scored(seed=seed, failure=failure.summary)

    def _known_baseline(self, index: int) -> Scored:
        key, seed = f"baseline/{self._context.places.current.name}/{index}", self._seed("search", index)
        self._context.once(
            "scored", key, "doctor", f"running the baseline with seed {seed}", lambda: self._of_the_baseline(seed)
        )
        return self._context.run.require("scored", Scored, key)

    @property
    def machine(self) -> Machine:
        if not self._context.run.keys("machine"):
            self._known_baseline(0)
        return self._context.run.require("machine", Machine)

    def _case(self, candidate: Variant, pairs: list[tuple[Scored, Scored]], final: bool = False) -> ScoreCase:
        project, terms = self._context.workspace.project, self._terms(candidate)
        hidden = evaluators_files(project, self._wanted)
        terms.changed_locked_files += [name for name in candidate.files if project / name in hidden]
        # A user's own two commands may seed as they like.
        searching = bool(self._context.run.keys("diagnosis"))
        seeding = searching and bool(
            _SEEDING.search(touches.changed_text(project, self._baseline, candidate, bare=True))
        )
        return ScoreCase(
            terms=terms,
            rules=self._rules,
            pairs=pairs,
            final=final,
            changes_seeding=seeding,
            gets_its_seed=all("{seed}" in side.command.text() for side in (self._baseline, candidate)),
        )

    @property
    def _deviation(self) -> float:
        values = [self._known_baseline(index).value for index in range(_SEARCH_SEEDS)]
        return max(statistics.stdev(values), 1e-3 * abs(statistics.mean(values)), 1e-12)

    def examine(self) -> tuple[Diagnosis, Verdict]:
        runs = [self._known_baseline(index) for index in range(_SEARCH_SEEDS)]
        case, seconds = (
            self._case(self._baseline, [(run, run) for run in runs]),
            statistics.mean(run.seconds for run in runs),
        )
        spread = statistics.stdev(math.log(case.ratio(run, runs[0])) for run in runs)
        noise = math.sqrt(2) * (_A_DEVIATION if self._rules.objective == "score" else max(spread, 0.02))
        mean = statistics.mean(run.value for run in runs)
        facts = [
            (self._wanted.name, f"{mean:.5g} ± {self._deviation:.2g} over {len(runs)} seeds"),
            ("A run", duration(seconds)),
        ]
        each = seconds + 1 + 3 * self._wanted.is_evaluated
        # The search sets time aside for half as many pairs as a score needs.
        diagnosis = Diagnosis.of_other_work(
            self.machine, seconds, noise, each, 4 * each * (self._wanted.seeds or FEWEST_SEEDS) / FEWEST_SEEDS, facts
        )
        return diagnosis, rule(self._context.run, case, "baseline")

    def screen(self, candidate: Variant, lead: float, deadline: float) -> Screening:
        index = self._screened[candidate.key] % _SEARCH_SEEDS
        self._screened[candidate.key] += 1
        ours = self._known_baseline(index)
        with self._context.spending("trial"):
            theirs = self._runs.run(candidate, ours.seed, deadline)
        self._context.run.put("scored", theirs, f"{candidate.key}/{index}")
        case = self._case(candidate, [(ours, theirs)])
        deviations = case.gain(ours, theirs) / self._deviation if math.isfinite(theirs.value) else -_MOST_DEVIATIONS
        as_speedup = math.exp(_A_DEVIATION * deviations / (1 + abs(deviations) / _MOST_DEVIATIONS))
        by_score = self._rules.objective == "score"
        found = Screening(as_speedup if by_score else case.ratio(ours, theirs), theirs.peak_bytes, False)
        return replace(
            found,
            score=theirs.value if by_score and math.isfinite(theirs.value) else None,
            is_suspect=case.verdict().result != "same",
        )

    def verify(self, candidate: Variant) -> Verdict:
        """From its trials, if it had any. Only `confirm` says whether it is no worse."""
        found = [
            (index, self._context.run.get("scored", Scored, f"{candidate.key}/{index}"))
            for index in range(_SEARCH_SEEDS)
        ]
        pairs = [(self._known_baseline(index), theirs) for index, theirs in found if theirs]
        return rule(self._context.run, self._case(candidate, pairs), candidate.key)

    def confirm(self, candidate: Variant) -> Confirmation:
        case, orders = self._case(candidate, [], final=True), list[bool]()

        def launch() -> _Pair:
            first, seed = pairing.candidate_goes_first(orders), self._seed(candidate.key, len(orders))
            theirs = self._of_the_candidate(candidate, seed) if first else None
            ours = self._of_the_baseline(seed, candidate.sealed)
            return _Pair(
                baseline=ours, candidate=theirs or self._of_the_candidate(candidate, seed), candidate_first=first
            )

        def next_pair() -> float:
            key = f"{candidate.key}/{len(orders) + 1}"
            self._context.once("scores", key, "confirmation", f"running fresh seed {len(orders) + 1}", launch)
            pair = self._context.run.require("scores", _Pair, key)
            orders.append(pair.candidate_first)
            case.pairs.append((pair.baseline, pair.candidate))
            measure = case.gain if by_score else case.ratio
            return math.nan if pair.candidate.failure else measure(*case.pairs[-1])

        by_score = self._rules.objective == "score"
        pairing.until_settled(self._context, next_pair, lambda _: case.is_settled, "{:+.4g}" if by_score else "{:.3f}x")
        verdict = rule(self._context.run, case, candidate.key)
        return Confirmation(
            verdict,
            case.speedup,
            self._measured(case) if case.speedup or case.score else None,
            case.is_settled,
            case.score,
        )

    def _measured(self, case: ScoreCase) -> Measurement:
        sides = list(zip(*case.pairs, strict=True))
        values, seconds, updates = (
            [statistics.mean(getattr(run, key) for run in side) for side in sides]
            for key in ("value", "seconds", "updates")
        )
        rows = [
            (self._wanted.name, f"{values[0]:.5g}", f"{values[1]:.5g}"),
            ("A run", duration(seconds[0]), duration(seconds[1])),
        ]
        rows += [("Updates", f"{updates[0]:,.0f}", f"{updates[1]:,.0f}")] if all(updates) else []
        ours, theirs = (max(run.peak_bytes for run in side) for side in sides)
        ratios = [case.ratio(*pair) for pair in case.pairs]
        return Measurement.of_other_work("a run", ratios, (seconds[0], seconds[1]), (ours, theirs), rows)

    def failure_when_sealed(self) -> str | None:
        def launch() -> Scored:
            return self._of_the_candidate(replace(self._baseline, sealed=True), self._seed("search", 0))

        key = f"sealed/{self._context.workspace.isolation}"
        self._context.once("scored", key, "audit", "running the baseline sealed", launch)
        return self._context.run.require("scored", Scored, key).failure
