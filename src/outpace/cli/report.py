from typing import Annotated

import typer

from outpace.cli import common
from outpace.errors import OutpaceError


def report(
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown, as for a CI summary.")] = False,
    as_json: common.Json = False,
) -> None:
    """Show the latest finished run, and write its HTML, Markdown and JSON reports."""
    from outpace.journal.store import open_journal
    from outpace.report import pages
    from outpace.stages import report as stage

    with open_journal(common.project(), exclusive=False) as journal:
        run = journal.latest(holding="outcome")
        if run is None:
            raise OutpaceError("No run has finished in this folder.", "Run `outpace optimize`, or `--resume` it.")
        if markdown and not as_json:
            print(pages.markdown(stage.report(common.project(), run)), end="")
        else:
            common.show_report(run, as_json)
