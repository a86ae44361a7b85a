from typing import Annotated

import typer

from outpace.cli import common
from outpace.errors import OutpaceError


def apply(
    branch: Annotated[
        str | None, typer.Option(metavar="NAME", help="Commit to a new git branch instead.")
    ] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Take the last apply back.")] = False,
    as_json: common.Json = False,
) -> None:
    """Write the verified config and patch, and print the command to run."""
    from outpace.journal.store import open_journal
    from outpace.stages import apply as stage

    if branch and undo:
        raise OutpaceError("--undo takes no --branch.", "Run `outpace apply --undo` alone.")
    with open_journal(common.project(), exclusive=True) as journal:
        done = (
            stage.undo(common.project()) if undo else stage.apply(common.project(), journal, branch)
        )
    if as_json:
        common.print_json(**done.model_dump(), undone=undo)
        return
    if done.branch:
        said = (
            f"Deleted the branch {done.branch}."
            if undo
            else f"Committed to the branch {done.branch}."
        )
    elif done.files:
        said = f"{'Restored' if undo else 'Wrote'} {', '.join(done.files)}."
    else:
        said = "No file needs to change."
    action = "Switch to it and run" if done.branch and not undo else "Run"
    common.say(f"{said} {action}:\n\n  {done.command}")
