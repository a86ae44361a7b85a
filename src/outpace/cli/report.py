from typing import TYPE_CHECKING, Annotated

import typer

from outpace.cli import common
from outpace.errors import OutpaceError
from outpace.units import count

if TYPE_CHECKING:
    from outpace.journal.store import Run


def report(
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print Markdown, as for a CI summary.")
    ] = False,
    recheck: Annotated[
        bool, typer.Option("--recheck", help="Derive its verdicts again from its evidence.")
    ] = False,
    as_json: common.Json = False,
) -> None:
    """Show the latest finished run, and write its HTML, Markdown and JSON reports."""
    from outpace.journal import tables
    from outpace.journal.store import open_journal
    from outpace.report import pages
    from outpace.stages import report as stage

    with open_journal(common.project(), exclusive=False) as journal:
        run = journal.latest(holding=tables.OUTCOME)
        if run is None:
            raise OutpaceError(
                "No run has finished in this folder.", "Run `outpace optimize`, or `--resume` it."
            )
        if recheck:
            _recheck(run, as_json)
        elif markdown and not as_json:
            print(pages.markdown(stage.report(common.project(), run)), end="")
        else:
            common.show_report(run, as_json)


def _recheck(run: "Run", as_json: bool) -> None:
    from outpace.operations.recheck import recheck

    verdicts, problems = recheck(run)
    if as_json:
        common.print_json(run=run.id, holds=not problems, verdicts=verdicts, problems=problems)
    else:
        holds = (
            f"Run {run.id} holds: its evidence matches its hashes, "
            f"and gives {count(verdicts, 'verdict')} again."
        )
        common.say(*problems or [holds])
    raise typer.Exit(1 if problems else 0)
