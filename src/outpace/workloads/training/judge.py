"""Decides which audits a verdict needs, and stops at the first that shows a difference.

Each side is audited as it runs by itself. Unless the numbers are identical, both are audited again: lifted to
float32, which judges the maths, and steered to the same weights, which takes the drift of training away.
"""

from dataclasses import replace

from outpace.errors import UnobservableError
from outpace.job.variant import Variant
from outpace.journal.store import Run
from outpace.run.mode import Mode
from outpace.verify import checks, precision, random_stream, steering
from outpace.verify.case import RULES, Case, Runs, Terms
from outpace.verify.checks import comparisons, execution, numerics, workload
from outpace.verify.evidence import Audit
from outpace.verify.verdict import Verdict
from outpace.workloads.training.collector import FREE, Collector
from outpace.workloads.training.dossier import Comparison, Dossier, Exhibit, Judgement, Three

_WITH_TOLERANCES = {"data", "model", "loss", "gradients", "weights", "evaluation", "reproduces", "resumes"}
_OF_SAMPLES = {"work", "data", "evaluation"}


class Judge:
    def __init__(self, collector: Collector, run: Run, baseline: Variant) -> None:
        self._collector = collector
        self._archive = collector.archive
        self._run = run
        self._baseline = baseline

    def audited(self, candidate: Variant, terms: Terms) -> Judgement:
        """Return the verdict of every check that audits can answer."""
        dossier = Dossier(terms=terms, real=self._unmeasured(candidate, FREE), rules=RULES)
        runs = self._archive.runs(dossier.real)
        # Identical numbers need no tolerance, and a crash has none.
        if runs.candidate.failure or numerics.is_bitwise(runs):
            return Judgement(verdict=self.verdict(dossier, candidate), dossier=dossier)
        dossier.steerable = bool(steering.gradient_sizes(runs.baseline, runs.candidate))
        verdict = self._compare_free(dossier, candidate)
        if verdict.result in ("same", "unproven") or self._may_have_chosen_other_samples(dossier, verdict):
            # Wide tolerances may have hidden from the first comparison that the random stream moved.
            fixed_random = dossier.fixed_random is not None or random_stream.draws_other_amounts(runs)
            dossier.data_follows_weights = verdict.result == "different"
            verdict = self._compare_closely(dossier, candidate, fixed_random)
            if not dossier.data_follows_weights and self._may_have_chosen_other_samples(dossier, verdict):
                dossier.data_follows_weights = True
                verdict = self.verdict(dossier, candidate)
            closest = self._archive.case(dossier).comparisons[-1]
            if verdict.result == "different" and not fixed_random and random_stream.has_moved(closest, verdict):
                verdict = self._compare_closely(dossier, candidate, fixed_random=True)
        return Judgement(dossier=dossier, verdict=verdict)

    def _compare_free(self, dossier: Dossier, candidate: Variant) -> Verdict:
        dossier.real = self.audits(candidate)
        verdict = self.recorded(dossier, candidate.key)
        if verdict.result == "different":
            self.require_repeatable(self._archive.runs(dossier.real))
            if random_stream.has_moved(self._archive.runs(dossier.real), verdict):
                dossier.fixed_random = self.audits(candidate, replace(FREE, fixed_random=True))
                verdict = self.recorded(dossier, candidate.key)
        return verdict

    def _may_have_chosen_other_samples(self, dossier: Dossier, verdict: Verdict) -> bool:
        """Return whether the samples differ, in a job that gets others when its weights take another course."""
        if verdict.result != "different" or not _failed(verdict) & _OF_SAMPLES:
            return False
        steered = self._mode(dossier, dossier.fixed_random is not None)
        if not steered.steering:
            return False
        modes = replace(steered, steering=None), steered
        free, moved = (self._read(self._collector.audit(self._baseline, mode)) for mode in modes)
        return not moved.failure and not steering.have_the_same_data(free, moved)

    def _compare_closely(self, dossier: Dossier, candidate: Variant, fixed_random: bool) -> Verdict:
        dossier.steered = dossier.lifted = None
        dossier.limits = []
        mode = self._mode(dossier, fixed_random)
        if not mode.steering:
            dossier.limits.append("the runs were not steered, since the probe cannot replace this job's gradients")
        elif problem := self._problem(self._collector.audit_both(candidate, mode)[0]):
            dossier.limits.append(f"the runs were not steered, since the baseline then {problem}")
            mode = replace(mode, steering=None)
        dossier.steerable = bool(mode.steering)
        dossier.lifted = self._lifted(dossier, candidate, mode)
        if mode.steering:
            dossier.steered = self._steered(dossier, candidate, mode)
        return self.verdict(dossier, candidate)

    def _lifted(self, dossier: Dossier, candidate: Variant, mode: Mode) -> Comparison | None:
        runs = self._archive.runs(dossier.real)
        # Weights that were rounded differently when they were stored stay different in float32.
        if runs.unit == precision.FULL_PRECISION or not precision.store_alike(runs.baseline, runs.candidate):
            return None
        mode = self._mode(dossier, mode.fixed_random, steered=bool(mode.steering), lifted=True)
        audits = self._unmeasured(candidate, mode)
        for name, exhibit in (("baseline", audits[0]), ("candidate", audits[2])):
            if problem := self._problem(exhibit, lifted=True):
                hidden = "an error as small as the job's own rounding would pass"
                dossier.limits.append(f"{hidden}, since in float32 the {name} {problem}")
                return None
        return _comparison(audits, mode)

    def _steered(self, dossier: Dossier, candidate: Variant, mode: Mode) -> Comparison:
        ours, reference, theirs = self._unmeasured(candidate, mode)
        if dossier.lifted:
            # How far the baseline is from its float32 self is the size of its rounding, if both got the same draws.
            own, lifted = self._read(ours), self._read(dossier.lifted.audits[0])
            draws = any(rank.random_forward for rank in own.ranks)
            same_formats = precision.unit(own) == self._archive.runs(dossier.real).unit
            if same_formats and not draws and own.length == lifted.length and steering.have_the_same_data(own, lifted):
                reference = dossier.lifted.audits[0]
        return _comparison((ours, reference, theirs), mode)

    def _problem(self, exhibit: Exhibit, lifted: bool = False) -> str | None:
        audit = self._read(exhibit)
        if lifted and precision.halves(audit):
            return f"still uses {', '.join(precision.halves(audit))}"
        return audit.failure or (execution.first_non_finite(audit) and "computes values that are not finite")

    def _mode(self, dossier: Dossier, fixed_random: bool, steered: bool = True, lifted: bool = False) -> Mode:
        runs = self._archive.runs(dossier.real)
        return replace(
            FREE,
            fixed_random=fixed_random,
            steering=steering.gradient_sizes(runs.baseline, runs.candidate) if steered else None,
            lifted=lifted,
            lifted_casts=lifted and bool(precision.stored_in_16_bits(runs.baseline)),
        )

    def rehearsal_mode(self, dossier: Dossier) -> Mode:
        if dossier.steered:
            return self._mode(dossier, dossier.steered.fixed_random)
        return replace(FREE, fixed_random=dossier.fixed_random is not None)

    def verdict(self, dossier: Dossier, candidate: Variant) -> Verdict:
        """Return the verdict. A tolerance is measured only once the least that it could be would refuse."""
        verdict = self.recorded(dossier, candidate.key)
        if _failed(verdict) & _WITH_TOLERANCES and dossier.real[0] == dossier.real[1]:
            dossier.real = self.audits(candidate)
            verdict = self.recorded(dossier, candidate.key)
        while _failed(verdict) & _WITH_TOLERANCES and (found := self._refusing_unmeasured(dossier, verdict)):
            audits = self.audits(candidate, self._mode(dossier, found.fixed_random, found.steered, found.lifted))
            if audits == found.audits:
                break
            found.audits = audits
            verdict = self.recorded(dossier, candidate.key)
        return verdict

    def _refusing_unmeasured(self, dossier: Dossier, verdict: Verdict) -> Comparison | None:
        runs = comparisons.first_to_refuse(self._archive.case(dossier))
        if runs is None:
            return None
        found = dossier.lifted if runs.lifted else dossier.steered if runs.steered else None
        if found is None or found.audits[0] == found.audits[1]:
            return found
        # The lifted baseline shows how the passes round, but not how the optimizer does or a choice flips.
        is_lifted = dossier.lifted and found.audits[1] == dossier.lifted.audits[0]
        in_the_passes = _failed(verdict) & {"loss", "gradients"} and not _failed(verdict) & {"weights", "data"}
        return found if is_lifted and not in_the_passes else None

    def recorded(self, dossier: Dossier, key: str) -> Verdict:
        verdict = checks.judge(self._archive.case(dossier))
        self._run.put("judgement", Judgement(dossier=dossier, verdict=verdict), key)
        return verdict

    def audits(self, candidate: Variant, mode: Mode = FREE) -> Three:
        ours, _, theirs = self._unmeasured(candidate, mode)
        unit = Runs(self._read(ours), self._read(ours), self._read(theirs), lifted=mode.lifted).unit
        perturbed = self._collector.audit(self._baseline, replace(mode, perturbation=unit))
        # A job that ends early when it is perturbed would shorten what is compared.
        usable = (mode.steering is None and not mode.lifted) or self._read(perturbed).length >= self._read(ours).length
        return ours, perturbed if usable else ours, theirs

    def _unmeasured(self, candidate: Variant, mode: Mode) -> Three:
        ours, theirs = self._collector.audit_both(candidate, mode)
        return ours, ours, theirs

    def _read(self, exhibit: Exhibit) -> Audit:
        return self._archive.read(exhibit, Audit)

    def require_repeatable(self, runs: Runs) -> None:
        """Raise unless the perturbed run had the baseline's first weights and its data, or chose other data itself."""
        again = Case(replace(runs, candidate=runs.perturbed), Terms())
        if diverged := execution.first_non_finite(runs.baseline):
            raise UnobservableError(f"In the baseline, {diverged}.", "Mend that first.")
        # A run that was perturbed at a candidate's lower precision starts too far off to say.
        for check in (workload.model, workload.data) if again.real.unit == runs.unit else ():
            if (finding := check(again)).status == "fail" and not (check is workload.data and self._repeats(runs)):
                second = f"In a second run: {finding.detail}"
                raise UnobservableError(
                    f"The job does not repeat, so nothing can be checked against it. {second}.",
                    "Seed whatever draws from the clock or the operating system, such as `random.Random()`.",
                )

    def _repeats(self, runs: Runs) -> bool:
        """Return whether two steered runs get the same data, so that only the weights made it differ."""
        mode = replace(FREE, steering=steering.gradient_sizes(runs.baseline, runs.baseline))
        if not mode.steering:
            return False
        first, second = (self._read(self._collector.audit(self._baseline, mode, repeat=n)) for n in (False, True))
        return not (first.failure or second.failure) and steering.have_the_same_data(first, second)


def _comparison(audits: Three, mode: Mode) -> Comparison:
    return Comparison(audits=audits, fixed_random=mode.fixed_random, steered=bool(mode.steering), lifted=mode.lifted)


def _failed(verdict: Verdict) -> set[str]:
    return {check.name for check in verdict.checks if check.status == "fail"}
