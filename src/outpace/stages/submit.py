"""One patch or some settings from a coding agent, as a trial of the latest run."""

import json
from dataclasses import dataclass

from outpace.errors import OutpaceError
from outpace.job.spec import Value
from outpace.journal.records import Offer, Setup, Trial
from outpace.patches.author import Draft
from outpace.search.space import Point
from outpace.search.strategy import Proposal
from outpace.stages import optimize, submission
from outpace.stages.campaign import Campaign
from outpace.stages.doctor import doctor
from outpace.stages.session import Session


@dataclass(frozen=True)
class Submitted:
    offer: Offer | None
    trial: Trial | None
    best: Trial | None


def submit(session: Session, draft: Draft | None, settings: dict[str, str], alone: bool, trusted: bool) -> Submitted:
    """On top of the best trial so far, unless `alone`."""
    context = optimize.latest(session, {"trust_patches": True} if trusted else {})
    campaign = Campaign(context, *doctor(context))
    submission.seal_again(campaign)
    onto = _with_settings(campaign, {} if alone else campaign.leader(), settings)
    offer = trial = None
    if draft:
        offer = submission.admit(
            context, campaign.menu, campaign.offers, draft, "agent", [[], campaign.menu.patches_in(onto)]
        )
        if offer.status == "untried":
            submission.seal(context, campaign.workload)
            campaign.reopen()
            reviewer = optimize.model_of(context)
            trial = submission.judge(campaign, offer, onto, context.deadline, reviewer)
    elif onto:
        proposal = Proposal(onto, "chosen by an agent")
        trial = campaign.runner.run(len(campaign.trials) + 1, proposal, campaign.lead(), context.deadline, True)
        if trial:
            campaign.record(trial)
    else:
        raise OutpaceError("Those settings are the baseline's own.", "Give a patch, or another value.")
    if trial is None and not (offer and offer.status == "refused"):
        raise OutpaceError("The time ran out, or the machine failed, before the trial ended.", "Submit it again.")
    return Submitted(offer, trial, campaign.trial_of(campaign.leader()) if campaign.leader() else None)


def _with_settings(campaign: Campaign, point: Point, settings: dict[str, str]) -> Point:
    """A setting may take a value that `outpace.yaml` does not list. The run keeps it as one more."""
    setup, point = campaign.context.run.require("setup", Setup), dict(point)
    known = {dimension.name: dimension for dimension in campaign.menu.dimensions}
    for given, text in settings.items():
        name = next((name for name in (given, f"patch:{given}") if name in known), None)
        if name is None:
            raise OutpaceError(f"{given} is not among what may change.", f"That is: {', '.join(known) or 'nothing'}.")
        value = _like(name, text, known[name].values[1])
        point.pop(name, None)
        if value != known[name].values[0]:
            excluded = [*known[name].when, *(d.name for d in known.values() if name in d.when)]
            point = {n: v for n, v in point.items() if n in setup.job.settings or n not in excluded} | {name: value}
        if value not in known[name].values:
            setup.job.settings[name].values.append(value)
    balanced = [point.get(setting.balances or "") for setting in setup.job.settings.values()]
    if 0 in balanced or setup.job.completed(point) is None:
        raise OutpaceError("That micro-batch does not divide the global batch.", "Choose one that does.")
    for name in point:
        for other, value in known[name].when.items():
            if point.get(other, known[other].values[0]) != value:
                raise OutpaceError(f"{name} changes only while {other} is {value}.", "Set that too.")
    campaign.context.run.put("setup", setup)
    campaign.reopen()
    return point


def _like(name: str, text: str, example: Value | None) -> Value:
    if isinstance(example, str):
        return text
    try:
        value = json.loads(text.lower())
    except ValueError:
        value = None
    if isinstance(example, bool) and isinstance(value, bool):
        return value
    if not isinstance(example, bool) and type(value) in (int, type(example)) and 0 <= value < 1e15:
        return float(value) if isinstance(example, float) else int(value)
    raise OutpaceError(f"{name} takes a value like {json.dumps(example)}, not {text!r}.", "Correct it.")
