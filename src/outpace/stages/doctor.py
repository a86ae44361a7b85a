"""Stage 2: run the baseline, and find out whether and how well it can be judged."""

from outpace.diagnose import missing
from outpace.diagnose.diagnosis import Diagnosis
from outpace.errors import UnobservableError
from outpace.job import variant
from outpace.journal.records import Note, Offer, Setup
from outpace.patches import rewrites
from outpace.run.failure import LaunchFailed
from outpace.stages.menu import Menu
from outpace.units import count, duration, size
from outpace.workloads.context import Context
from outpace.workloads.kinds import workload_for
from outpace.workloads.seam import Workload


def doctor(context: Context) -> tuple[Workload, Diagnosis]:
    project, run = context.workspace.project, context.run
    setup = run.require("setup", Setup)
    for name, setting in setup.job.settings.items():  # a setting that cannot be written fails before any launch
        variant.build(project, setup.job, {name: [*setting.values, setting.current or 1][0]})
    workload = workload_for(context, setup.job, variant.build(project, setup.job, {}), setup.options)
    diagnosis, verdict = workload.examine()
    context.use_machine(diagnosis.machine)
    setup.sources = variant.hashes(project, workload.sources) | setup.sources
    run.put("setup", setup)
    if verdict.result != "same":
        blocking = next(check for check in verdict.checks if check.blocks)
        step = f"Go on without that check with `--waive {blocking.name}`."
        raise UnobservableError(
            f"The job cannot be judged. {verdict.reason}.",
            step if blocking.status == "unchecked" else "Make two runs of the job give the same numbers.",
        )
    run.put("diagnosis", diagnosis)
    run.put("verdict", verdict, "baseline")
    usual = f"{duration(diagnosis.update_seconds)} an update, {size(diagnosis.peak_bytes)}, noise {diagnosis.noise:.1%}"
    context.progress.done(
        f"baseline: {', '.join(diagnosis.facts[0]) if diagnosis.facts else usual}, isolated by {setup.isolation}"
    )
    if not run.keys("profile") and not run.keys("no_profile"):
        _profile(context, workload, diagnosis)
    return workload, diagnosis


def _profile(context: Context, workload: Workload, diagnosis: Diagnosis) -> None:
    """Store the profile and the rewrites that it suggests. A job that cannot be profiled can still be searched."""
    menu, run = Menu.of(context.workspace.project, context.run), context.run
    part = "the profile, and so every rewrite"
    failed: list[str] = []
    seen = None
    with missing.unless_it_fails(part, failed):
        try:
            seen = workload.profile(menu.variant({}))
        except LaunchFailed as failure:
            if failure.cause != "out_of_time":
                failed.append(missing.sentence(part, f"Under the profiler the job {failure.summary}"))
    if failed:
        run.put("no_profile", Note(text=failed[0]))
    if seen is None:
        return
    profile, scene = seen
    profile.update_seconds = diagnosis.update_seconds
    profile.timed_itself = False
    for patch in rewrites.find(menu.texts, scene, profile.missing):
        run.put("offer", Offer(patch=patch), patch.name)
    run.put("scene", scene)
    run.put("profile", profile)
    if names := [d.name for d in Menu.of(menu.project, run).dimensions if d.name not in menu.job.settings]:
        context.progress.done(f"found {count(len(names), 'rewrite')}: {', '.join(names).replace('patch:', '')}")
