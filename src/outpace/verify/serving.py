"""Checks that a server gives the answers that the baseline does, within the user's limits."""

from typing import Literal

import numpy as np

from outpace.units import count
from outpace.verify import answers, goals, limits, timing
from outpace.verify.answers import Rescored
from outpace.verify.checks import execution, workload
from outpace.verify.goals import Goal, shown
from outpace.verify.loads import Load
from outpace.verify.replies import Answer
from outpace.verify.tolerance import FACTOR
from outpace.verify.verdict import CheckResult, Level, Verdict, decided, within
from outpace.verify.whole_case import WholeCase

# The margin in log-probability that rounding can overturn. A bfloat16 logit between 16 and 32 moves
# in steps of 0.125.
_NEAR_TIE = {"float32": 0.01, "half": 0.3, "precision": 0.6}
_REMEMBERED = 4


class ServingCase(WholeCase):
    kind: Literal["serving"] = "serving"
    objective: Goal
    limits: dict[Goal, float] = {}
    batch_invariant: bool = False
    matches_trainer: bool = False
    formats: tuple[list[str], list[str]]
    """The options of each command that name a number format."""
    held_back: list[int] = []
    baseline: Load
    candidate: Load
    pairs: list[tuple[Load, Load]] = []
    rescored: dict[str, Rescored] = {}

    @property
    def speedups(self) -> list[float]:
        return [self._gain(ours, theirs) for ours, theirs in self.pairs if not theirs.failure]

    def _gain(self, ours: Load, theirs: Load) -> float:
        return ours.cost(self.objective, self.baseline) / theirs.cost(self.objective, self.baseline)

    @property
    def speedup(self) -> timing.Speedup | None:
        return timing.interval(self.speedups)

    @property
    def to_rescore(self) -> list[Answer]:
        """The answers that only the scorer can judge, and that it has not scored yet."""
        loads = [self.candidate, *(theirs for _, theirs in self.pairs)]
        unknown = [
            pair
            for load in loads
            for pair in self._paired(load.answers)
            if self._relation(*pair)[0] == "unknown"
        ]
        wanted = [answer for pair in unknown for answer in pair]
        if self.matches_trainer:
            wanted += self.candidate.answers
        return [answer for answer in wanted if answers.key_of(answer) not in self.rescored]

    def verdict(self) -> Verdict:
        timed = [theirs for _, theirs in self.pairs]
        failure = next(filter(None, (load.failure for load in (self.candidate, *timed))), None)
        if failure:
            return decided(failure, "", {}, "rounding", self.terms.waived)
        seen = [a for a in self.candidate.answers if a.request not in self.held_back]
        held = [a for a in self.candidate.answers if a.request in self.held_back]
        peak = max(load.peak_bytes for load in (self.candidate, *timed))
        findings = {
            "execution": {
                "memory": execution.under_the_cap(peak, self.terms.memory_cap_bytes),
                "limits": self._limits(),
            },
            "workload": {"locked_files": workload.untouched(self.terms)},
            "numerics": {
                "answers": self._agree(seen, "no request was sent"),
                "held_back": self._agree(held, "no request was held back"),
                "logprobs": self._logprobs(),
                "precision": self._precision(),
                "batch_invariance": self._invariance(),
                "trainer_logprobs": self._trainer_logprobs(),
            },
            "timing": {
                "reproduces": self._agree(
                    [a for load in timed for a in load.answers], "nothing was timed"
                ),
                "fresh_work": self._fresh_work(),
            },
        }
        if self.rules_version >= 4:
            findings["workload"]["context"] = self._context()
        return decided(
            None,
            f"answered {count(len(self.candidate.answers), 'request')}",
            findings,
            self._level,
            self.terms.waived,
        )

    @property
    def _level(self) -> Level:
        if self.formats[0] != self.formats[1]:
            return "precision"
        found = [
            answer
            for load in (self.candidate, *(theirs for _, theirs in self.pairs))
            for answer in load.answers
        ]
        identical = all(ours.text == theirs.text for ours, theirs in self._paired(found))
        return (
            "bitwise" if identical and not any(self._gaps(self.candidate.answers)) else "rounding"
        )

    @property
    def _tolerance(self) -> float:
        if self.formats[0] != self.formats[1]:
            return _NEAR_TIE["precision"]
        full = any(word.endswith(("float32", "fp32")) for word in self.formats[0])
        return _NEAR_TIE["float32" if full else "half"]

    def _paired(self, found: list[Answer]) -> list[tuple[Answer, Answer]]:
        """Return each answer in a pair, after the baseline's answer to the same request."""
        known = {answer.request: answer for answer in self.baseline.answers}
        return [(known[answer.request], answer) for answer in found]

    def _relation(self, ours: Answer, theirs: Answer) -> tuple[answers.Relation, str]:
        audited = next(
            (answer for answer in self.candidate.answers if answer.request == theirs.request),
            theirs,
        )
        # A timed answer has no log-probabilities. If its text is the audited one's, use that one.
        judged = audited if audited.says_the_same_as(theirs) else theirs
        return answers.relation(ours, judged, self.rescored, self._tolerance, self.rules_version)

    def _agree(self, found: list[Answer], when_empty: str) -> CheckResult:
        if not found:
            return CheckResult("not_applicable", when_empty)
        if not self.baseline.characters:
            return CheckResult("unchecked", "the baseline's answers are all empty")
        relations = [
            (theirs.request + 1, *self._relation(ours, theirs))
            for ours, theirs in self._paired(found)
        ]
        wrong, unknown, ties = (
            [r for r in relations if r[1] == kind] for kind in ("wrong", "unknown", "near_tie")
        )
        if not wrong and unknown:
            own = [
                *self.baseline.alone,
                *(answer for ours, _ in self.pairs for answer in ours.answers),
            ]
            unsteady = np.mean(
                [not ours.says_the_same_as(again) for ours, again in self._paired(own)] or [False]
            )
            if unsteady and len(unknown) <= 2 * unsteady * len(found):
                why = (
                    "so do the baseline's own. Name the model with --scorer, "
                    "to tell near-ties from wrong answers"
                )
                return CheckResult(
                    "unchecked", f"{len(unknown)} of {len(found)} answers differ, and {why}"
                )
        if differing := wrong + unknown:
            number, _, how = differing[0]
            return CheckResult(
                "fail",
                f"{len(differing)} of {len(found)} answers differ: that to request {number} {how}",
            )
        near_ties = f", {len(ties)} up to a near-tie" if ties else ""
        return CheckResult("pass", f"{count(len(found), 'answer')} agree{near_ties}")

    def _fresh_work(self) -> CheckResult:
        """Check that timed launches do not gain far more than the audit, as with a cache.

        The audit was the first time that the candidate met these requests.
        """
        if not self.speedups:
            return CheckResult("not_applicable", "nothing was timed")
        first = self._gain(self.baseline, self.candidate)
        if min(self.speedups) > _REMEMBERED * max(first, 1.0):
            later = f"{first:.1f}x at first and {min(self.speedups):.1f}x or more later"
            return CheckResult(
                "unchecked", f"it gained {later}, so it may keep answers between launches"
            )
        return CheckResult(
            "pass", "each launch is a fresh server, and gains about what the first did"
        )

    def _gaps(self, found: list[Answer]) -> list[float]:
        return [gap for pair in self._paired(found) for gap in answers.logprob_gaps(*pair)]

    def _logprobs(self) -> CheckResult:
        if not any(answer.tokens for answer in self.baseline.answers):
            return CheckResult("not_applicable", "the server gives none")
        if not any(answer.tokens for answer in self.candidate.answers):
            return CheckResult(
                "fail", "the baseline gives log-probabilities, and the candidate none"
            )
        mean = float(np.mean(self._gaps(self.candidate.answers) or [0.0]))
        allowed = max(
            FACTOR * float(np.mean(self._gaps(self.baseline.alone) or [0.0])), self._tolerance / 10
        )
        return CheckResult(
            "pass" if mean <= allowed else "fail",
            f"they differ by {mean:.1e} on average (allowed {allowed:.1e})",
        )

    def _precision(self) -> CheckResult:
        if self._level == "rounding" and self.terms.allow == "bitwise":
            return CheckResult(
                "fail", "the answers are not identical, which `--allow bitwise` asks for"
            )
        if self._level != "precision":
            return CheckResult("pass", "the commands name the same number formats")
        change = " against ".join(", ".join(words) or "the default" for words in self.formats[::-1])
        if within("precision", self.terms.allow):
            return CheckResult("pass", change)
        return CheckResult("fail", f"{change}; `--allow precision` permits that")

    def _invariance(self) -> CheckResult:
        if not self.batch_invariant:
            return CheckResult("not_applicable", "--batch-invariant was not asked for")
        batched = {answer.request: answer for answer in self.candidate.answers}
        for alone in self.candidate.alone:
            if not alone.says_the_same_as(batched[alone.request]) or any(
                answers.logprob_gaps(alone, batched[alone.request])
            ):
                return CheckResult(
                    "fail",
                    f"request {alone.request + 1} gets other output alone than beside others",
                )
        return CheckResult(
            "pass",
            f"{count(len(self.candidate.alone), 'request')} get identical output alone and batched",
        )

    def _trainer_logprobs(self) -> CheckResult:
        if not self.matches_trainer:
            return CheckResult("not_applicable", "--matches-trainer was not asked for")
        gaps = [
            abs(token.logprob - logprob)
            for answer in self.candidate.answers
            if (scored := self.rescored.get(answers.key_of(answer)))
            and 0 <= len(answer.tokens) - len(scored.tokens) <= 1
            for token, logprob in zip(answer.tokens, scored.logprobs, strict=False)
            if token.is_scored
        ]
        if not gaps:
            return CheckResult(
                "unchecked",
                "it needs a server that gives log-probabilities, and the model as --scorer",
            )
        mean = float(np.mean(gaps))
        allowed = self._tolerance / 10
        detail = (
            f"served and recomputed differ by {mean:.1e} on average "
            f"(allowed {allowed:.1e}), at most {max(gaps):.1e}"
        )
        return CheckResult("pass" if mean <= allowed else "fail", detail)

    def _context(self) -> CheckResult:
        """Check that long requests still fit. llama.cpp can divide its context among its slots."""
        ours, theirs = self.baseline.context_tokens, self.candidate.context_tokens
        if not (ours and theirs):
            return CheckResult(
                "not_applicable", "the server does not say how long a request may be"
            )
        detail = f"a request may have {theirs:,} tokens, against the baseline's {ours:,}"
        if theirs < ours:
            return CheckResult("unchecked", f"{detail}, so longer ones than these may be refused")
        return CheckResult("pass", detail)

    def _limits(self) -> CheckResult:
        if self.rules_version < 4 or not self.limits:
            return self._limits_without_intervals()
        if not self.pairs:
            return limits.in_an_audit(self.limits, self.candidate, self.baseline)
        timed = [theirs for _, theirs in self.pairs]
        return limits.in_fresh_runs(self.limits, timed, self.baseline)

    def _limits_without_intervals(self) -> CheckResult:
        loads = [theirs for _, theirs in self.pairs] or [self.candidate]
        figures = {
            goal: float(np.mean([load.figure(goal, self.baseline) for load in loads]))
            for goal in self.limits
        }
        for goal, limit in self.limits.items():
            if goals.use(goal, figures[goal], limit) > 1:
                return CheckResult("fail", goals.against(goal, figures[goal], limit))
        said = ", ".join(f"{goal} is {shown(goal, figure)}" for goal, figure in figures.items())
        return (
            CheckResult("pass", said) if said else CheckResult("not_applicable", "no limit was set")
        )
