from pathlib import Path
from typing import Annotated

import typer

from outpace.cli import common
from outpace.units import count


def replay(
    table: Annotated[Path, typer.Argument(metavar="TABLE.csv", help="A sweep of measured runs.")],
    task: Annotated[
        str | None, typer.Option(help="The task to search, if the table has several.")
    ] = None,
    trials: Annotated[int, typer.Option(min=0, help="How many rows to try.")] = 16,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    experience: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A sweep or an export to learn from first."),
    ] = None,
    as_json: common.Json = False,
) -> None:
    """Run the search against a table of recorded runs.

    It neither reads nor feeds the experience bank.
    """
    from outpace.experience import sweeps
    from outpace.operations import replay as stage
    from outpace.redaction import redact
    from outpace.report import terminal

    chosen = sweeps.find(sweeps.read(table), task)
    problem = stage.problem_of(chosen, table, experience or [])
    tried = stage.replay(chosen, problem, trials, seed)
    speeds = [result.speed or 0.0 for result in chosen.results]
    best = max((row for row in tried if speeds[row]), key=lambda row: speeds[row], default=None)
    share = 0.0 if best is None else speeds[best] / max(speeds)
    if as_json:
        used = [source.name for source in problem.experience]
        common.print_json(
            task=chosen.name, tried=tried, best=best, share_of_best=share, experience=used
        )
        return
    out = terminal.console()
    out.print(
        f"{share:.1%} of the best of {count(len(speeds), 'row')}, "
        f"after {count(len(tried), 'trial')}."
    )
    rows = [("Row", "Result", "Settings")]
    for row in tried:
        settings = " ".join(f"{name}={value}" for name, value in chosen.points[row].items())
        failure = "oom" if chosen.results[row].fate == "out_of_memory" else "failed"
        result = f"{speeds[row] / max(speeds):.1%}" if speeds[row] else failure
        rows.append((str(row), result, redact(settings)))
    terminal.print_rows(out, rows)
