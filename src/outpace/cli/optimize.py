import typer

from outpace.cli import common


def optimize(
    words: common.Words = None,
    trials: common.Trials = None,
    time: common.Time = common.DEFAULT_TIME,
    memory_cap: common.MemoryCap = None,
    allow: common.Allow = None,
    waive: common.Waive = None,
    run_length: common.RunLength = None,
    resume: common.Resume = False,
    isolation: common.Isolation = common.IsolationName.auto,
    as_json: common.Json = False,
) -> None:
    """Find a faster configuration: init, doctor, search and report in one. Leaves your files alone."""
    from outpace.job.command import Command
    from outpace.stages import optimize as stage

    given = common.given_options(allow, memory_cap, waive, trials=trials, run_length=run_length)
    with common.session(time, isolation) as session:
        run = stage.optimize(session, Command.from_words(words) if words else None, given, resume)
        raise typer.Exit(common.show_report(run, as_json))
