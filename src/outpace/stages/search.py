"""Stage 3: try settings and patches, then confirm the best."""

import functools

from outpace import clock
from outpace.diagnose.diagnosis import Diagnosis
from outpace.journal.records import Note, Outcome, Setup, Trial
from outpace.patches.models.model import Model
from outpace.run.place import Place
from outpace.search.findings import findings
from outpace.search.strategy import Proposal, Search
from outpace.stages.authoring import Authoring, keep_what_worked
from outpace.stages.campaign import Campaign
from outpace.stages.crew import Crew, crew_for
from outpace.stages.finals import Finals
from outpace.stages.session import require_unchanged
from outpace.stages.submission import seal_again
from outpace.units import duration, size
from outpace.verify.verdict import within
from outpace.workloads.context import Context
from outpace.workloads.seam import Workload


def _out_of_time(needed_seconds: float | None = None) -> str:
    needs = f", which takes about {duration(needed_seconds)}" if needed_seconds else ""
    return f"Too little time was left to try and confirm another candidate{needs}. `--resume` goes on from here."


def search(context: Context, workload: Workload, diagnosis: Diagnosis, model: Model | None = None) -> Outcome:
    campaign = Campaign(context, workload, diagnosis)
    seal_again(campaign)
    trials = campaign.menu.options.trials
    if model:
        # The model writes on top of what is quick to find, and the search then combines its patches with the rest.
        authoring = Authoring(campaign, model)
        authoring.ask_for_priors()
        _try_candidates(campaign, trials // 2, spare_seconds=context.seconds_left / 2)
        authoring.write_patches()
    stopped = _try_candidates(campaign, trials)
    outcome = Finals(campaign).outcome()
    outcome.complete &= stopped is None or _cannot_pay(campaign) is not None
    outcome.machine = diagnosis.machine
    _explain(campaign, outcome)
    outcome.notes += [*filter(None, [stopped]), *campaign.notes, *_advice(campaign, outcome)]
    require_unchanged(context.workspace.project, context.run.require("setup", Setup))
    context.run.put("outcome", outcome)
    keep_what_worked(context.run, campaign.menu, outcome, model)
    return outcome


def _try_candidates(campaign: Campaign, most_trials: int, spare_seconds: float = 0.0) -> str | None:
    """Why it stopped early, if it did."""
    stopped, exhausted = None, False
    if campaign.strategy is None or len(campaign.trials) >= most_trials:
        return None
    with crew_for(campaign) as crew:
        while True:
            room = len(campaign.trials) + len(crew.pending) < most_trials and not (stopped or exhausted)
            if room and (place := crew.free_place):
                pending = len(crew.pending)
                stopped = _start_a_trial(
                    campaign, campaign.strategy.supposing(crew.pending), crew, place, spare_seconds
                )
                exhausted = len(crew.pending) == pending
                continue
            if not crew.pending:
                return stopped
            for trial in crew.finished():
                exhausted, stopped = False, _record(campaign, trial) or stopped


def _start_a_trial(campaign: Campaign, strategy: Search, crew: Crew, place: Place, spare_seconds: float) -> str | None:
    """Unless none is worth its cost. Returns why the search must stop, if it must."""
    context, reserve = campaign.context, campaign.reserve(campaign.leader())
    if (proposal := strategy.ask()) is None:
        return None
    if reason := _cannot_pay(campaign):
        return reason
    proposal = _unless_too_dear(campaign, strategy, proposal, context.seconds_left - max(reserve, spare_seconds))
    deadline = context.deadline - max(reserve, campaign.reserve(proposal.point), spare_seconds)
    if strategy.seconds(proposal.point) > deadline - clock.now():
        deadline = context.deadline - max(reserve, spare_seconds)
        left, seconds = deadline - clock.now(), strategy.seconds(proposal.point)
        if seconds > left and (proposal := strategy.ask(left)) is None:
            return _out_of_time(seconds + reserve)
    number = 0 if crew.works_side_by_side else len(campaign.trials) + 1
    crew.start(
        place, proposal.point, functools.partial(campaign.runner.run, number, proposal, campaign.lead(), deadline)
    )
    return None


def _record(campaign: Campaign, trial: Trial | None) -> str | None:
    if trial is None:
        return _out_of_time()
    campaign.record(trial.model_copy(update={"number": len(campaign.trials) + 1}))
    failing = trial.fate == "machine_fault"
    return f"The search stopped, since the machine kept failing: a run {trial.detail}." if failing else None


def _unless_too_dear(campaign: Campaign, strategy: Search, proposal: Proposal, seconds: float) -> Proposal:
    """Compiling may take very long. So a quick trial comes first, and between slow ones when time is short."""
    affordable = bool(campaign.trials) and strategy.seconds(proposal.point) < seconds / 4
    if affordable or not campaign.menu.starts_slowly(proposal.point):
        return proposal
    if campaign.trials and not campaign.menu.starts_slowly(campaign.trials[-1].settings):
        return strategy.best_guess() or proposal
    return strategy.ask(quick=True) or proposal


def _cannot_pay(campaign: Campaign) -> str | None:
    diagnosis = campaign.diagnosis
    whole_run = (campaign.menu.options.run_length or 0) * diagnosis.update_seconds
    spent = sum(t.seconds for t in campaign.trials) + diagnosis.trial_seconds + campaign.reserve(campaign.leader())
    if not whole_run or spent <= whole_run / 2:
        return None
    why = f"the whole run takes {duration(whole_run)}, so even twice the speed would not pay for more trials"
    return f"The search stopped: {why}."


def _explain(campaign: Campaign, outcome: Outcome) -> None:
    if campaign.strategy is None:
        return
    outcome.findings = findings(
        campaign.strategy.beliefs, {n: v for n, v in outcome.choice.items() if campaign.menu.holds({n: v})}
    )
    for change in outcome.changes if outcome.speedup else ():
        if gain := next((effect for effect in outcome.findings.gains if effect.name == change.key), None):
            if outcome.speedup and len(outcome.findings.gains) == 1:  # it was measured, so no estimate is needed
                gain.estimate, gain.low, gain.high = outcome.speedup.estimate, outcome.speedup.low, outcome.speedup.high
            change.gain, change.gain_low, change.gain_high = gain.estimate, gain.low, gain.high
    campaign.notes += campaign.knowledge.notes


def _advice(campaign: Campaign, outcome: Outcome) -> list[str]:
    job, options = campaign.menu.job, campaign.menu.options
    peak = outcome.measurement.peak_bytes[0] if outcome.measurement else campaign.diagnosis.peak_bytes
    notes = [note.text for note in campaign.context.run.all("no_profile", Note)]
    if not (campaign.menu.dimensions or job.settings or job.unreachable or options.restrictions.described):
        notes.append("The job has no setting that Outpace knows. Run `outpace init` and declare some in outpace.yaml.")
    held = [name for name, setting in job.settings.items() if setting.level == "precision"]
    if held and not within("precision", options.allow) and not options.restrictions.allow:
        notes.append(f"`--allow precision` would also try {', '.join(held)}, which may give more.")
    recipes = [name for name, setting in job.settings.items() if setting.level == "quality"]
    if recipes and not job.metric:
        notes.append(f"{', '.join(recipes)} would change the recipe, and is tried only against a `--metric`.")
    if options.memory_cap_bytes and peak > options.memory_cap_bytes:
        notes.append(f"The baseline itself is over the memory cap: its peak is {size(peak)}.")
    return notes
