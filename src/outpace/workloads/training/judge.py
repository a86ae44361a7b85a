"""Decides which audits a verdict needs, and stops at the first that shows a difference.

Each side is audited as it runs by itself. Unless the numbers are identical, both are audited again:
lifted to float32, which judges the maths, and steered to the same weights, which takes the drift of
training away.
"""

from dataclasses import replace

from outpace.job.variant import Variant
from outpace.journal.store import Run
from outpace.run.mode import Mode
from outpace.verify import (
    checks,
    precision,
    random_stream,
    redrawing,
    regrouping,
    steering,
)
from outpace.verify.case import RULES, Runs, Terms
from outpace.verify.checks import comparisons, execution, numerics
from outpace.verify.evidence import Audit
from outpace.verify.verdict import Verdict
from outpace.workloads.training.collector import FREE, Collector
from outpace.workloads.training.repeatability import require_repeatable
from outpace.workloads.training.stored import (
    AUDITS,
    JUDGEMENTS,
    Comparison,
    EvidenceList,
    Judgement,
    RecordRef,
    Three,
)

_WITH_TOLERANCES = {
    "data",
    "model",
    "loss",
    "gradients",
    "weights",
    "evaluation",
    "saves",
    "reproduces",
    "resumes",
}
_OF_SAMPLES = {"work", "data", "evaluation"}


class Judge:
    def __init__(self, collector: Collector, run: Run, baseline: Variant) -> None:
        self._collector = collector
        self._reader = collector.reader
        self._run = run
        self._baseline = baseline

    def audited(self, candidate: Variant, terms: Terms) -> Judgement:
        """Return the verdict of every check that audits can answer."""
        evidence = EvidenceList(terms=terms, real=self._unmeasured(candidate, FREE), rules=RULES)
        runs = self._reader.runs(evidence.real)
        if not runs.candidate.failure:
            evidence.by_value = regrouping.regrouped(runs.baseline, runs.candidate)
            evidence.real = self._unmeasured(candidate, _free(evidence))
        if runs.redrawn and (seeded := self._from_seeded_values(evidence, candidate)):
            return seeded
        return self._despite_other_draws(evidence, candidate)

    def _from_seeded_values(self, own: EvidenceList, candidate: Variant) -> Judgement | None:
        """Judge both sides from the same first values. Return None if the pairing may be wrong."""
        sides = self._read(own.real[0]), self._read(own.real[2])
        pairs = redrawing.pairing(*sides)
        if not pairs:
            return None
        by_value = redrawing.regrouped(*sides)
        evidence = own.model_copy(
            update={"first_values": pairs, "by_value": by_value, "as_run": own.real}, deep=True
        )
        evidence.real = self._unmeasured(candidate, _free(evidence))
        if not redrawing.are_random(sides[0], self._read(evidence.real[0])):
            return None
        judgement = self._despite_other_draws(evidence, candidate)
        is_paired = judgement.verdict.result != "failed"
        return judgement if is_paired and _failed(judgement.verdict) <= {"model"} else None

    def _despite_other_draws(self, evidence: EvidenceList, candidate: Variant) -> Judgement:
        """Judge the candidate, and again with the job's own draws fixed if they may be at fault."""
        unjudged = evidence.model_copy(update={"fixed_draws": True}, deep=True)
        judgement = self._judged(evidence, candidate)
        if judgement.verdict.result == "different" and (
            self._draws_by_itself(evidence)
            or random_stream.may_draw_other_samples(
                self._reader.runs(evidence.real), judgement.verdict
            )
        ):
            return self._judged(unjudged, candidate)
        return judgement

    def _draws_by_itself(self, evidence: EvidenceList) -> bool:
        """Return whether a side still draws in its forward pass when its dropout is fixed."""
        fixed = [runs for runs in self._reader.case(evidence).comparisons if runs.fixed_random]
        sides = [side for runs in fixed for side in (runs.baseline, runs.candidate)]
        return any(rank.random_forward for side in sides for rank in side.ranks)

    def _only_one_side_draws(self, evidence: EvidenceList) -> bool:
        """Return whether one side still draws when its dropout is fixed, and the other does not."""
        sides = map(self._read, evidence.fixed_random or ())
        return len({any(rank.random_forward for rank in side.ranks) for side in sides}) == 2

    def _judged(self, evidence: EvidenceList, candidate: Variant) -> Judgement:
        runs = self._reader.runs(evidence.real)
        # Identical numbers need no tolerance, and a crash has none.
        if runs.candidate.failure or numerics.is_bitwise(runs):
            return Judgement(verdict=self.verdict(evidence, candidate), evidence=evidence)
        evidence.steerable = bool(steering.gradient_sizes(runs.baseline, runs.candidate))
        verdict = self._compare_free(evidence, candidate)
        needs_fixed_draws = "model" in _unchecked(verdict) or (
            verdict.result == "different" and self._only_one_side_draws(evidence)
        )
        if needs_fixed_draws and not evidence.fixed_draws:
            return Judgement(evidence=evidence, verdict=verdict)
        evidence.data_follows_weights = self._may_have_chosen_other_samples(evidence, verdict)
        # Close gradients may yet show that the samples only enter the model in another way.
        if _failed(verdict) <= {"work", "data"} or evidence.data_follows_weights:
            # The first comparison's wide tolerances may have hidden that the random stream moved.
            fixed_random = evidence.fixed_random is not None or random_stream.draws_other_amounts(
                runs
            )
            verdict = self._compare_closely(evidence, candidate, fixed_random)
            if not evidence.data_follows_weights and self._may_have_chosen_other_samples(
                evidence, verdict
            ):
                evidence.data_follows_weights = True
                verdict = self.verdict(evidence, candidate)
            closest = self._reader.case(evidence).comparisons[-1]
            if (
                verdict.result == "different"
                and not fixed_random
                and random_stream.has_moved(closest, verdict)
            ):
                verdict = self._compare_closely(evidence, candidate, fixed_random=True)
        return Judgement(evidence=evidence, verdict=verdict)

    def _compare_free(self, evidence: EvidenceList, candidate: Variant) -> Verdict:
        evidence.real = self.audits(candidate, _free(evidence))
        verdict = self.recorded(evidence, candidate.key)
        if verdict.result == "different":
            runs = self._reader.runs(evidence.real)
            require_repeatable(self._collector, self._baseline, runs)
            if evidence.fixed_draws or random_stream.has_moved(runs, verdict):
                mode = _free(evidence, fixed_random=True)
                evidence.fixed_random = self._unmeasured(candidate, mode)
                if evidence.fixed_draws or not self._only_one_side_draws(evidence):
                    evidence.fixed_random = self.audits(candidate, mode)
                verdict = self.recorded(evidence, candidate.key)
        return verdict

    def _may_have_chosen_other_samples(self, evidence: EvidenceList, verdict: Verdict) -> bool:
        """Return whether the samples differ, in a job whose samples depend on its weights."""
        if verdict.result != "different" or not _failed(verdict) & _OF_SAMPLES:
            return False
        steered = self._mode(evidence, evidence.fixed_random is not None)
        if not steered.steering:
            return False
        modes = replace(steered, steering=None), steered
        free, moved = (self._read(self._collector.audit(self._baseline, mode)) for mode in modes)
        return not moved.failure and not steering.have_the_same_data(free, moved)

    def _compare_closely(
        self, evidence: EvidenceList, candidate: Variant, fixed_random: bool
    ) -> Verdict:
        """Add the steered and lifted audits to the evidence where possible, and judge again."""
        evidence.steered = None
        evidence.lifted = None
        evidence.limits = []
        mode = self._mode(evidence, fixed_random)
        if not mode.steering:
            evidence.limits.append(
                "the runs were not steered, since the probe cannot replace this job's gradients"
            )
        elif problem := self._problem(self._collector.audit_both(candidate, mode)[0]):
            evidence.limits.append(f"the runs were not steered, since the baseline then {problem}")
            mode = replace(mode, steering=None)
        evidence.steerable = bool(mode.steering)
        evidence.lifted = self._lifted(evidence, candidate, mode)
        if mode.steering:
            evidence.steered = self._steered(evidence, candidate, mode)
        return self.verdict(evidence, candidate)

    def _lifted(self, evidence: EvidenceList, candidate: Variant, mode: Mode) -> Comparison | None:
        """Return the lifted audits, or None if the job needs none or cannot be lifted."""
        runs = self._reader.runs(evidence.real)
        # Weights that were rounded differently when they were stored stay different in float32.
        if runs.unit == precision.FULL_PRECISION or not precision.store_alike(
            runs.baseline, runs.candidate
        ):
            return None
        mode = self._mode(evidence, mode.fixed_random, steered=bool(mode.steering), lifted=True)
        audits = self._unmeasured(candidate, mode)
        for name, ref in (("baseline", audits[0]), ("candidate", audits[2])):
            if problem := self._problem(ref, lifted=True):
                hidden = "an error as small as the job's own rounding would pass"
                evidence.limits.append(f"{hidden}, since in float32 the {name} {problem}")
                return None
        return Comparison.of(audits, mode)

    def _steered(self, evidence: EvidenceList, candidate: Variant, mode: Mode) -> Comparison:
        ours, reference, theirs = self._unmeasured(candidate, mode)
        if evidence.lifted:
            # The baseline's distance from its lifted run is the size of its rounding, if both got
            # the same random draws.
            own = self._read(ours)
            lifted = self._read(evidence.lifted.audits[0])
            draws = any(rank.random_forward for rank in own.ranks)
            same_formats = precision.unit(own) == self._reader.runs(evidence.real).unit
            if (
                same_formats
                and not draws
                and own.length == lifted.length
                and steering.have_the_same_data(own, lifted)
            ):
                reference = evidence.lifted.audits[0]
        return Comparison.of((ours, reference, theirs), mode)

    def _problem(self, ref: RecordRef, lifted: bool = False) -> str | None:
        """Return why this audit cannot be used in a comparison, or None if it can."""
        audit = self._read(ref)
        if lifted and precision.halves(audit):
            return f"still uses {', '.join(precision.halves(audit))}"
        return audit.failure or (
            execution.first_non_finite(audit) and "computes values that are not finite"
        )

    def _mode(
        self, evidence: EvidenceList, fixed_random: bool, steered: bool = True, lifted: bool = False
    ) -> Mode:
        runs = self._reader.runs(evidence.real)
        return replace(
            _free(evidence, fixed_random),
            steering=steering.gradient_sizes(runs.baseline, runs.candidate) if steered else None,
            lifted=lifted,
            lifted_casts=lifted and bool(precision.stored_in_16_bits(runs.baseline)),
        )

    def tracing_mode(self, evidence: EvidenceList) -> Mode:
        """Return the formats and the randomness of the closest audits, without their steering."""
        closest = self._reader.case(evidence).comparisons[-1]
        return self._mode(evidence, closest.fixed_random, steered=False, lifted=closest.lifted)

    def rehearsal_mode(self, evidence: EvidenceList) -> Mode | None:
        """Return a mode in which the sides keep the same samples, or None if there is none."""
        if evidence.data_follows_weights and (closest := evidence.lifted or evidence.steered):
            return self._mode(evidence, closest.fixed_random, closest.steered, closest.lifted)
        if evidence.steered:
            return self._mode(evidence, evidence.steered.fixed_random)
        if evidence.data_follows_weights:
            return None
        return _free(evidence, evidence.fixed_random is not None)

    def verdict(self, evidence: EvidenceList, candidate: Variant) -> Verdict:
        """Return the verdict. A tolerance is measured only if its least possible value refuses."""
        verdict = self.recorded(evidence, candidate.key)
        if _failed(verdict) & _WITH_TOLERANCES and evidence.real[0] == evidence.real[1]:
            evidence.real = self.audits(candidate, _free(evidence))
            verdict = self.recorded(evidence, candidate.key)
        while _failed(verdict) & _WITH_TOLERANCES and (
            found := self._refusing_unmeasured(evidence, verdict)
        ):
            audits = self.audits(
                candidate, self._mode(evidence, found.fixed_random, found.steered, found.lifted)
            )
            if audits == found.audits:
                break
            found.audits = audits
            verdict = self.recorded(evidence, candidate.key)
        return self._despite_a_flip(evidence, candidate, verdict)

    def _despite_a_flip(
        self, evidence: EvidenceList, candidate: Variant, verdict: Verdict
    ) -> Verdict:
        """Audit both sides once more if steered runs agree at first, and differ only later.

        Kernels that round differently in every run may flip one of the model's choices, such as a
        token's expert. That does not recur, and a fault does.
        """
        first = min((c.update or 1 for c in verdict.checks if c.status == "fail"), default=1)
        if first == 1 or _failed(verdict) != {"gradients"}:
            return verdict
        runs = comparisons.first_to_refuse(self._reader.case(evidence))
        found = runs and runs.steered and (evidence.lifted if runs.lifted else evidence.steered)
        if not found:
            return verdict
        mode = self._mode(evidence, found.fixed_random, found.steered, found.lifted)
        ours, theirs = (
            self._collector.audit(side, mode, repeat=True) for side in (self._baseline, candidate)
        )
        found.audits = ours, found.audits[1], theirs
        return self.recorded(evidence, candidate.key)

    def _refusing_unmeasured(self, evidence: EvidenceList, verdict: Verdict) -> Comparison | None:
        """Return the comparison that refuses the candidate, if its tolerance is not measured."""
        runs = comparisons.first_to_refuse(self._reader.case(evidence))
        if runs is None:
            return None
        found = evidence.lifted if runs.lifted else evidence.steered if runs.steered else None
        if found is None or found.audits[0] == found.audits[1]:
            return found
        # The lifted baseline shows how the passes round, but not how the optimizer rounds or how
        # one of the model's choices flips.
        is_lifted = evidence.lifted and found.audits[1] == evidence.lifted.audits[0]
        failed = _failed(verdict)
        in_the_passes = failed & {"loss", "gradients"} and not failed & {"weights", "data"}
        return found if is_lifted and not in_the_passes else None

    def recorded(self, evidence: EvidenceList, key: str) -> Verdict:
        """Judge the evidence as it stands, store the judgement, and return its verdict."""
        verdict = checks.judge(self._reader.case(evidence))
        self._run.put(JUDGEMENTS, Judgement(evidence=evidence, verdict=verdict), key)
        return verdict

    def audits(self, candidate: Variant, mode: Mode = FREE) -> Three:
        """Return the audits of the baseline, the perturbed baseline and the candidate."""
        ours, _, theirs = self._unmeasured(candidate, mode)
        unit = Runs(self._read(ours), self._read(ours), self._read(theirs), lifted=mode.lifted).unit
        perturbed = self._collector.audit(self._baseline, replace(mode, perturbation=unit))
        # A job that ends early when it is perturbed would shorten what is compared.
        is_free = mode.steering is None and not mode.lifted
        usable = is_free or self._read(perturbed).length >= self._read(ours).length
        return ours, perturbed if usable else ours, theirs

    def _unmeasured(self, candidate: Variant, mode: Mode) -> Three:
        """Return three audits with the baseline's as the perturbed one: the least tolerances."""
        ours, theirs = self._collector.audit_both(candidate, mode)
        return ours, ours, theirs

    def _read(self, ref: RecordRef) -> Audit:
        return self._reader.read(ref, AUDITS)


def _free(evidence: EvidenceList, fixed_random: bool = False) -> Mode:
    """Return the mode of an audit that is neither steered nor lifted."""
    return replace(
        FREE,
        by_value=evidence.by_value,
        first_values=evidence.first_values,
        fixed_random=fixed_random,
        fixed_draws=fixed_random and evidence.fixed_draws,
    )


def _unchecked(verdict: Verdict) -> set[str]:
    return {check.name for check in verdict.checks if check.status == "unchecked"}


def _failed(verdict: Verdict) -> set[str]:
    return {check.name for check in verdict.checks if check.status == "fail"}
