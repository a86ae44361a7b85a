from outpace.cli import common, kinds, patching
from outpace.units import count, duration


@kinds.with_work
def doctor(
    words: common.Words = None,
    time: common.Time = common.DEFAULT_TIME,
    memory_cap: common.MemoryCap = None,
    allow: common.Allow = None,
    waive: common.Waive = None,
    instruction: patching.Instruction = None,
    gpu_hours: common.GpuHours = None,
    isolation: common.Isolation = common.IsolationName.auto,
    as_json: common.Json = False,
    *,
    work: kinds.Work,
) -> None:
    """Run the baseline: where its time goes, whether it repeats, and what a search will cost."""
    from outpace.diagnose.profile import Profile
    from outpace.job.command import Command
    from outpace.journal.records import Options
    from outpace.report import profile_text, terminal, view
    from outpace.stages import campaign, init, instruct
    from outpace.stages import doctor as stage
    from outpace.stages.menu import Menu

    given = common.given_options(allow, memory_cap, waive)
    with common.session(time, isolation, gpu_hours) as session:
        job = init.job_for(session, Command.from_words(words) if words else None, work)
        context = session.begin("optimize", job, Options.of(job, given))
        instruct.instruct(context, instruction, None)
        _, diagnosis = stage.doctor(context)
        menu, profile = Menu.of(session.project, context.run), context.run.get("profile", Profile)
        missing = view.missing_from(context.run)
    trials = menu.planned_trials
    seconds = trials * diagnosis.trial_seconds + campaign.confirmation_seconds(diagnosis) if trials else 0.0
    if as_json:
        common.print_json(
            **diagnosis.model_dump(mode="json"),
            isolation=session.workspace.isolation,
            search={"trials": trials, "seconds": seconds},
            profile=profile and profile.as_json(),
            missing=missing,
            editable=list(menu.texts),
            choices=menu.described,
            restrictions=menu.options.restrictions.described,
        )
        return
    out = terminal.console()
    out.print("The job can be observed and judged.", style="bold green")
    compiling = ", plus compile time" if any(dimension.slow_start for dimension in menu.dimensions) else ""
    ahead = f"about {count(trials, 'trial')}. With the fewest confirming pairs that is about {duration(seconds)}"
    plan = f"will make {ahead}{compiling}" if trials else "has no setting or rewrite to try"
    out.print("\n".join([f"`outpace search --resume` {plan}.", *missing, ""]))
    terminal.print_rows(out, [*view.diagnosis_rows(diagnosis), ("Isolation", session.workspace.isolation)])
    tables = profile_text.tables(profile, 0) if profile else {}
    terminal.print_tables(out, {heading: tables[heading] for heading in ("Findings", "Hot spots") if heading in tables})
