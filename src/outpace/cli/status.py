from outpace.cli import common
from outpace.units import count


def status(as_json: common.Json = False) -> None:
    """List the finished trials of the latest run."""
    from outpace.journal.records import Trial
    from outpace.journal.store import open_journal
    from outpace.report import terminal

    with open_journal(common.project(), exclusive=False) as journal:
        run = journal.latest("optimize")
        trials = run.all("trial", Trial) if run else []
        finished = bool(run and run.keys("outcome"))
    if as_json:
        common.print_json(run=run and run.id, finished=finished, trials=[t.model_dump(mode="json") for t in trials])
    elif run is None:
        print("Nothing has run in this folder.")
    else:
        print(f"Run {run.id} is {'finished' if finished else 'not finished'}, with {count(len(trials), 'trial')}.")
        if trials:
            terminal.print_rows(terminal.console(), [(str(t.number), t.label, t.summary) for t in trials])
