"""A written patch, from its text to its verdict: the gates, a sealed trial, an audit and a review."""

import re
from dataclasses import replace
from typing import Literal

from outpace.diagnose.profile import Profile, Scene
from outpace.errors import OutpaceError
from outpace.job.patch import Patch, patched
from outpace.journal.records import Offer, Setup, Trial
from outpace.patches import amdahl, gates
from outpace.patches.author import Draft, review
from outpace.patches.models.model import Model
from outpace.patches.replies import Refused
from outpace.run.workspace import Workspace
from outpace.search.space import Point
from outpace.search.strategy import Proposal
from outpace.stages.campaign import Campaign
from outpace.stages.menu import Menu
from outpace.workloads.context import Context
from outpace.workloads.seam import Workload

_BEYOND_THE_NOISE = 1.15
_UNSEALED = "Code that a model wrote would run with your network, and could read your keys."


def require_seal(workspace: Workspace, trusted: bool, problem: str | None = None) -> bool:
    """Whether such code runs sealed. Running it otherwise takes the user's word."""
    problem = problem if workspace.can_seal() else "Neither bubblewrap nor Landlock is in force."
    if problem and not (trusted or workspace.consents(f"{problem} {_UNSEALED}")):
        raise OutpaceError(f"{problem} {_UNSEALED}", "Install bubblewrap 0.11, or accept that with --trust-patches.")
    return problem is None


def seal(context: Context, workload: Workload) -> None:
    """Before such code runs. A job that needs what a seal takes away would make every patch look broken."""
    failure = workload.failure_when_sealed() if context.workspace.can_seal() else None
    setup = context.run.require("setup", Setup)
    problem = failure and f"Without network and keys, the job {failure.rstrip('.')}."
    setup.sealed = require_seal(context.workspace, setup.options.trust_patches, problem)
    setup.options.trust_patches |= not setup.sealed
    context.run.put("setup", setup)


def seal_again(campaign: Campaign) -> None:
    """A run may be resumed under another isolation."""
    if any(patch.is_written for patch in campaign.menu.patches):
        seal(campaign.context, campaign.workload)
        campaign.reopen()


def admit(
    context: Context,
    menu: Menu,
    known: list[Offer],
    draft: Draft,
    author: Literal["model", "agent"],
    bases: list[list[Patch]],
) -> Offer:
    """Stored at once, as untried or refused. It may have been written on top of any of the `bases`."""
    title = " ".join(draft.title.split())[:80] or "A patch without a title"
    stem = "_".join(re.findall(r"[a-z0-9]{1,16}", draft.title.lower())[:4]) or author
    number = 1
    while (name := f"{stem}_{number}" if number > 1 else stem) in [offer.patch.name for offer in known]:
        number += 1
    offer = Offer(patch=Patch(name=name, title=title, reason=draft.reason, author=author, edits=[]), status="untried")
    try:
        offer.patch = gated(menu, offer.patch, draft, bases)
        # An agent may have blamed a failure on the settings that it gave with the patch.
        settled = ("offered", "void", *["failed"] * (author == "model"))
        if same := [o for o in known if o.patch.edits == offer.patch.edits and o.status in settled]:
            raise Refused(f"it is the same as {same[0].patch.name}")
    except Refused as refusal:
        offer = Offer(patch=offer.patch.model_copy(update={"edits": []}), status="refused", detail=str(refusal))
        context.progress.done(f"patch {name}: refused, since {refusal}")
    context.run.put("offer", offer, name)
    return offer


def gated(menu: Menu, blank: Patch, draft: Draft, bases: list[list[Patch]]) -> Patch:
    """Raises Refused."""
    base, *others = bases
    before = patched(menu.texts, base)
    try:
        after = draft.applied_to(before)
    except Refused:
        if not others:
            raise
        return gated(menu, blank, draft, others)
    gates.check(before, after, recipe_may_change=menu.job.metric is not None)
    patch = blank.rebased(menu.texts, base, after)
    if objection := menu.objection(patch) if patch.edits else "it only undoes other patches":
        raise Refused(objection)
    patch.slow_start = any(re.search(r"\bcompile\b|flex_attention", edit.text) for edit in patch.edits)
    return patch


def judge(campaign: Campaign, offer: Offer, onto: Point, deadline: float, reviewer: Model | None) -> Trial | None:
    """Tries it on top of a point, and stores what became of it. None if the time ran out, which leaves it untried."""
    patch, context = offer.patch, campaign.context
    displaced = {other.key for other in campaign.menu.patches if other.excludes(patch)}
    point = {name: value for name, value in onto.items() if name not in displaced} | {patch.key: True}
    runner = replace(campaign.runner, menu=replace(campaign.menu, patches=[*campaign.menu.patches, patch]))
    proposal = Proposal(point, f"written by {'a model' if patch.author == 'model' else 'an agent'}")
    trial = runner.run_on_top(
        len(campaign.trials) + 1, proposal, [patch.key], campaign.lead(), deadline, always_audit=True
    )
    if trial is None or trial.fate == "machine_fault":
        return None
    # One that only lacks memory may fit beside other settings.
    offer.status, offer.detail = "offered" if trial.fate in ("ran", "out_of_memory") else "failed", trial.detail
    if trial.status == "different":
        offer.detail += _departure(campaign, runner.menu, trial)
    if offer.status == "offered":
        _review(campaign, offer, trial, (trial.speedup or 1) / (campaign.lead() if onto else 1), reviewer)
    campaign.record(trial)
    context.run.put("offer", offer, patch.name)
    campaign.reopen()
    return trial


def _departure(campaign: Campaign, menu: Menu, trial: Trial) -> str:
    found = campaign.workload.departure(menu.variant(trial.settings))
    return f". {found}" if found else ""


def _review(campaign: Campaign, offer: Offer, trial: Trial, gain: float, reviewer: Model | None) -> None:
    menu, run = campaign.menu, campaign.context.run
    profile, scene = run.get("profile", Profile), run.get("scene", Scene)
    ceiling = amdahl.ceiling(offer.patch, menu.texts, profile, scene) if profile and scene else None
    result = f"It gave {gain:.2f}x in one short trial." if trial.score is None else f"It scored {trial.score:.5g}."
    if ceiling and gain > _BEYOND_THE_NOISE * ceiling:
        offer.detail = f"its {gain:.2f}x is more than the {ceiling:.2f}x that the profile explains"
        result += f" That is more than the {ceiling:.2f}x which the time in the changed code explains, so look closely."
    if reviewer:
        campaign.context.progress.doing(f"reviewing {offer.patch.name}")
        verdict, offer.review = review(reviewer, menu.options, menu.job, menu.diff(offer.patch), result)
        if verdict == "void":
            offer.status, trial.status, trial.fate, trial.detail = "void", "void", "wrong", offer.review
