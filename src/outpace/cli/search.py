import typer

from outpace.cli import common


def search(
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
    """Try the settings in outpace.yaml, and confirm the best."""
    from outpace.stages import optimize as stage

    given = common.given_options(allow, memory_cap, waive, trials=trials, run_length=run_length)
    with common.session(time, isolation) as session:
        run = stage.optimize(session, None, given, resume) if resume else stage.search_after_doctor(session, given)
        raise typer.Exit(common.show_report(run, as_json))
