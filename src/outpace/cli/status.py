from outpace.cli import common
from outpace.units import count

_MOST_TRIALS = 40


def status(as_json: common.Json = False) -> None:
    """List the finished trials of the latest run."""
    from outpace.evolve.controls import Controls
    from outpace.journal import tables
    from outpace.journal.store import is_busy, open_journal
    from outpace.report import terminal
    from outpace.report.evolution import Evolution

    with open_journal(common.project(), exclusive=False) as journal:
        run = journal.latest("optimize")
        trials = run.all(tables.TRIALS) if run else []
        finished = bool(run and run.has(tables.OUTCOME))
        evolution = run and Evolution.of(run)
    if not is_busy(common.project()):
        state = "ended"
    elif Controls(common.project()).is_paused:
        state = "paused"
    else:
        state = "running"
    if as_json:
        more = {"evolution": evolution.as_json()} if evolution else {}
        common.print_json(
            run=run and run.id,
            finished=finished,
            state=state,
            **more,
            trials=[t.model_dump(mode="json") for t in trials],
        )
    elif run is None:
        print("Nothing has run in this folder.")
    else:
        standing = state
        if state == "ended":
            standing = "finished" if finished else "not finished"
        print(f"Run {run.id} is {standing}, with {count(len(trials), 'trial')}.")
        shown: dict[str, list[tuple[str, ...]]] = {
            "Latest trials": [(str(t.number), t.label, t.summary) for t in trials[-_MOST_TRIALS:]]
        }
        if evolution:
            shown["Gain so far, unconfirmed"] = [*evolution.gain_rows]
            shown["Open directions"] = [
                (str(d.number), d.title) for d in evolution.directions if d.status == "open"
            ]
            waiting = [node for node in evolution.nodes if node.fate == "waiting"]
            shown["Waiting for `evolve --approve`"] = [
                (str(node.number), node.detail, node.diff) for node in waiting
            ]
        terminal.print_tables(
            terminal.console(), {heading: rows for heading, rows in shown.items() if rows}
        )
