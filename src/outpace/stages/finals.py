"""The best candidate, confirmed by runs that had no part in choosing it."""

from outpace.diagnose.diagnosis import Diagnosis
from outpace.job import variant
from outpace.job.spec import Choice
from outpace.journal.records import Measurement, Options, Outcome, Setup, Trial
from outpace.run.failure import LaunchFailed
from outpace.search.space import Point
from outpace.stages.campaign import Campaign
from outpace.stages.menu import Menu
from outpace.units import count
from outpace.verify.verdict import Verdict, within
from outpace.workloads.context import Context
from outpace.workloads.seam import Confirmation

_OF_THE_BASELINE_ALONE = ("completes", "finite", "clocks", "reproduces")
_MOST_FINALISTS = 4
_SEAL_MATTERS = 1.3


class Finals:
    def __init__(self, campaign: Campaign) -> None:
        self._campaign, self._context, self._menu = campaign, campaign.context, campaign.menu
        self._timed: list[Choice] = []
        """The finalists whose pairs were read in this sitting."""

    def outcome(self) -> Outcome:
        outcome = self._or_the_earlier(self._confirm_the_best())
        self._campaign.notes += self._left_out()
        return outcome

    def _left_out(self) -> list[str]:
        """Say which changes could not be searched, and why."""
        menu, strategy = self._menu, self._campaign.strategy
        barred = strategy.beliefs.without_effect if strategy else set()
        found = {name: why for trial in self._campaign.trials for name, why in trial.without_effect.items()}
        dropped = [f"The search gave up on a change: {why}." for n, why in found.items() if menu.leader_of(n) in barred]
        return [*(f"{name} was not searched, since {why}." for name, why in menu.job.unreachable.items()), *dropped]

    def _or_the_earlier(self, outcome: Outcome) -> Outcome:
        """A resume keeps a confirmed gain that is clearly larger. The larger of two close ones would flatter."""
        earlier = self._context.run.get("outcome", Outcome)
        if earlier and earlier.score and earlier.changes and not outcome.changes and earlier.choice not in self._timed:
            return earlier.model_copy(update={"complete": outcome.complete})
        if not (earlier and earlier.speedup and still_allowed(earlier, self._menu.options)):
            return outcome
        settings = earlier.choice
        trials = [trial for trial in self._campaign.in_the_space() if trial.settings == settings]
        if not trials or trials[-1].fate != "ran" or settings in self._timed:
            return outcome
        if outcome.speedup and outcome.speedup.high > earlier.speedup.low:
            return outcome
        return earlier.model_copy(update={"notes": [], "complete": outcome.complete})

    def _confirm_the_best(self) -> Outcome:
        """The next leader gets its turn only after a failure or too slow a start, never after a poor speedup.
        So the interval needs no correction for the choice.
        """
        campaign, menu = self._campaign, self._menu
        too_slow: list[Point] = []
        for _ in range(_MOST_FINALISTS):
            left = (p for p in campaign.finalists() if p not in too_slow and not (too_slow and menu.starts_slowly(p)))
            if (point := next(left, None)) is None:
                break
            trial = campaign.trial_of(point).model_copy()
            try:
                verdict = campaign.workload.verify_finalist(menu.variant(trial.settings), campaign.reserve(point))
                if not campaign.runner.reject_unless_same(trial, verdict) and (outcome := self._confirm(trial)):
                    return outcome
            except LaunchFailed as failure:
                campaign.runner.attribute(trial, failure)
                if failure.cause == "out_of_time" or trial.fate == "machine_fault":
                    why = f"a run {failure.summary}. `--resume` tries again"
                    campaign.notes.append(f"The best candidate was not confirmed: {why}.")
                    return no_gain(self._context, complete=False)
            if trial.fate == "ran":
                too_slow.append(point)
            else:
                campaign.record(trial)
        return no_gain(self._context, complete=True)

    def _confirm(self, trial: Trial) -> Outcome | None:
        candidate, notes = self._menu.variant(trial.settings), self._campaign.notes
        confirmation = self._campaign.workload.confirm(candidate)
        speedup, measurement = confirmation.speedup, confirmation.measurement
        best = f"The best candidate ({trial.label})"
        if self._campaign.runner.reject_unless_same(trial, confirmation.verdict):
            return None
        if measurement is None or not (speedup or confirmation.score):
            notes.append(f"{best} was not confirmed before the time ran out. `--resume` goes on from here.")
            return no_gain(self._context, complete=False)
        self._timed.append(trial.settings)
        if not confirmation.shows_a_gain:
            more = "" if confirmation.settled else " `--resume` adds more pairs."
            notes.append(f"{best} measured {interval_of(confirmation)}, which is no sure gain.{more}")
            return no_gain(self._context, complete=confirmation.settled)
        length, break_even = self._menu.options.run_length, measurement.break_even_updates or 0
        if length and break_even > length:
            notes.append(f"{best} starts so slowly that it pays only after {count(break_even, 'update')}.")
            return None
        notes += sealing_notes(candidate, measurement, self._campaign.diagnosis)
        return outcome_of(self._menu, trial.settings, confirmation)


def sealing_notes(candidate: variant.Variant, measurement: Measurement, diagnosis: Diagnosis) -> list[str]:
    if not candidate.sealed or measurement.rows:
        return []
    faster = diagnosis.update_seconds / measurement.update_seconds[0]
    note = (
        f"Both sides were timed without network and keys, and the baseline ran {faster:.1f} times as fast as "
        "earlier. If it does more with them, your gain will be smaller."
    )
    return [note] if faster > _SEAL_MATTERS else []


def interval_of(confirmation: Confirmation) -> str:
    if speedup := confirmation.speedup:
        return f"{speedup.low:.2f}x to {speedup.high:.2f}x"
    assert confirmation.score is not None
    return f"a gain of {confirmation.score.low:+.3g} to {confirmation.score.high:+.3g}"


def outcome_of(menu: Menu, choice: Choice, confirmation: Confirmation) -> Outcome:
    candidate = menu.variant(choice)
    return Outcome(
        **dict(confirmation.verdict),
        speed=confirmation.speedup.speed if confirmation.speedup else None,
        speedup=confirmation.speedup,
        score=confirmation.score,
        changes=menu.changes(choice),
        command=candidate.command.text(),
        patch=variant.diff(menu.project, menu.variant({}), candidate),
        files={name: variant.sha256(content) for name, content in candidate.files.items()},
        measurement=confirmation.measurement,
        complete=confirmation.settled,
    )


def still_allowed(outcome: Outcome, options: Options) -> bool:
    if not (outcome.level and outcome.measurement and within(outcome.level, options.allow)):
        return False
    return not options.memory_cap_bytes or outcome.measurement.peak_bytes[1] <= options.memory_cap_bytes


def no_gain(context: Context, complete: bool) -> Outcome:
    verdict, job = context.run.require("verdict", Verdict, "baseline"), context.run.require("setup", Setup).job
    checks = [check for check in verdict.checks if check.name in _OF_THE_BASELINE_ALONE]
    return Outcome(result="same", checks=checks, command=job.launch.text(), complete=complete)
