from outpace.cli import common
from outpace.units import count, duration


def doctor(
    words: common.Words = None,
    time: common.Time = common.DEFAULT_TIME,
    waive: common.Waive = None,
    isolation: common.Isolation = common.IsolationName.auto,
    as_json: common.Json = False,
) -> None:
    """Run the baseline: where its time goes, whether it repeats, and what a search will cost."""
    from outpace.job.command import Command
    from outpace.journal.records import Options
    from outpace.report import terminal, view
    from outpace.stages import doctor as stage
    from outpace.stages import init, knowledge, search

    options = Options(**common.given_options(waive=waive))
    with common.session(time, isolation) as session:
        job = init.job_for(session, Command.from_words(words) if words else None)
        _, diagnosis = stage.doctor(session.begin("optimize", job, options))
    trials = knowledge.planned_trials(job, options)
    seconds = trials * diagnosis.trial_seconds + search.confirmation_seconds(diagnosis) if trials else 0.0
    if as_json:
        cost = {"trials": trials, "seconds": seconds}
        common.print_json(**diagnosis.model_dump(mode="json"), isolation=session.workspace.isolation, search=cost)
        return
    out = terminal.console()
    out.print("The job can be observed and judged.", style="bold green")
    compiling = ", plus compile time" if any(setting.slow_start for setting in job.settings.values()) else ""
    out.print(f"`outpace search` will make about {count(trials, 'trial')} in {duration(seconds)}{compiling}.\n")
    terminal.print_rows(out, [*view.diagnosis_rows(diagnosis), ("Isolation", session.workspace.isolation)])
