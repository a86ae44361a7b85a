"""Audit launches: the runs that record everything."""

import contextlib

from outpace.job.facts import Description
from outpace.job.variant import Variant
from outpace.run.failure import LaunchFailed
from outpace.run.launch import Launch, Limits
from outpace.run.spawn import Mode
from outpace.run.workspace import Workspace
from outpace.verify import precision
from outpace.verify.evidence import Audit, Machine, Rank
from outpace.workloads.training.plan import FEWEST_UPDATES, Plan


def describe(workspace: Workspace, variant: Variant, limits: Limits) -> Description:
    """Run to the first update, and ask the job what it accepts."""
    with Launch(workspace, variant, Mode(audit=True, describe=True), limits) as launch:
        launch.advance(1)
        first = launch.ranks[0]
        batch = first.updates[0]["batch"]
        seen = {
            "sources": sorted(launch.sources()),
            "samples": batch["samples"],
            "micro_batches": batch["calls"],
        }
        return Description.model_validate({**first.facts, **first.description, **seen})


def audit_baseline(workspace: Workspace, variant: Variant, limits: Limits, updates: int | None) -> tuple[Audit, Plan]:
    """The first audit also finds out how long an update takes, and so how many to make."""
    with Launch(workspace, variant, Mode(audit=True), limits) as launch:
        launch.advance(1)
        audit = _collect(launch, FEWEST_UPDATES)
        seconds = min(sum(update.phases.values()) for update in audit.ranks[0].updates[2:])
        plan = Plan.for_updates_of(seconds, updates)
        audit = _as_far_as_it_goes(launch, audit, plan.updates)
        return audit, plan if audit.length == plan.updates else Plan.for_updates_of(seconds, audit.length)


def audit(workspace: Workspace, variant: Variant, limits: Limits, mode: Mode, plan: Plan) -> Audit:
    with Launch(workspace, variant, mode, limits) as launch:
        launch.advance(1)
        found = _as_far_as_it_goes(launch, _collect(launch, 1), plan.updates)
        # Counting operations changes how a compiled model runs, so it takes an update of its own.
        if mode.perturbation and not mode.fixed_dropout and launch.update == plan.updates:
            with contextlib.suppress(LaunchFailed):
                dtype = precision.compute_dtype(found).replace("tf32", "float32")
                found.peak_flops = sum(answer["peak_flops"] for answer in launch.ask("measure", dtype=dtype))
                launch.advance(plan.updates + 1)
                found.update_flops = sum(rank.updates[-1]["flops"] for rank in launch.ranks)
        return found


def _as_far_as_it_goes(launch: Launch, so_far: Audit, updates: int) -> Audit:
    try:
        return _collect(launch, updates)
    except LaunchFailed as failure:
        if failure.cause != "ended":
            raise
    made = min(len(rank.updates) for rank in launch.ranks)
    ranks = [
        Rank.model_validate({**dict(known), "updates": rank.updates[:made]})
        for known, rank in zip(so_far.ranks, launch.ranks, strict=True)
    ]
    return so_far.model_copy(update={"ranks": ranks})


def _collect(launch: Launch, updates: int) -> Audit:
    peak_bytes = launch.advance(updates).peak_bytes if updates > launch.update else 0
    answers = zip(launch.ranks, launch.ask("collect"), strict=True)
    return Audit(
        ranks=[Rank.model_validate({**summary, "updates": rank.updates}) for rank, summary in answers],
        machine=Machine.model_validate(launch.ranks[0].facts),
        peak_bytes=peak_bytes,
        sources=launch.sources(),
    )
