import datetime
from pathlib import Path
from typing import Annotated

import typer

from outpace.cli import common
from outpace.errors import OutpaceError
from outpace.units import count, size

app = typer.Typer(
    rich_markup_mode=None, no_args_is_help=True, help="What earlier searches found, and sharing it."
)
_STUDY = "An id, or a name, from `outpace experience list`."


@app.command("list")
def list_studies(as_json: common.Json = False) -> None:
    """List the studies in the bank: one for each search, or each task of a sweep."""
    from outpace.experience.bank import location, open_bank
    from outpace.report import terminal

    with open_bank() as bank:
        found = bank.listings()
    if as_json:
        studies = [{**vars(listing), "profile": listing.profile.model_dump()} for listing in found]
        common.print_json(bank=str(location()), studies=studies)
    elif not found:
        print(
            "The bank is empty. Every search feeds it, and `outpace experience import` takes files."
        )
    else:
        days = [datetime.date.fromtimestamp(listing.added_at).isoformat() for listing in found]
        rows = [
            (s.id, day, count(s.trials, "trial"), s.name)
            for s, day in zip(found, days, strict=True)
        ]
        terminal.print_rows(terminal.console(), rows)


@app.command()
def show(study: Annotated[str, typer.Argument(help=_STUDY)], as_json: common.Json = False) -> None:
    """Show a study: its job, and its fastest trials."""
    from outpace.experience.bank import open_bank
    from outpace.report import terminal

    with open_bank() as bank:
        found = bank.study(bank.named(study)[-1])
    if as_json:
        common.print_json(**found.model_dump(mode="json"))
        return
    out = terminal.console()
    out.print(f"{found.name} ({found.id}): {count(len(found.records), 'trial')}", style="bold")
    facts = found.profile.model_dump(exclude_defaults=True, exclude={"phase_shares", "noise"})
    if facts:
        terminal.print_rows(out, [(name, str(value)) for name, value in facts.items()])
    rows = [("Result", "Peak", "Settings")]
    fastest = sorted(found.records, key=lambda r: (r.result.fate != "ran", -(r.result.speed or 0)))
    for record in fastest[:20]:
        result = record.result
        settings = " ".join(
            f"{key}={value}".removesuffix(".0") for key, value in record.settings.items()
        )
        failure = record.cause if record.cause not in ("", "unknown") else result.fate
        outcome = f"{result.speed or 0:.4g}" if result.fate == "ran" else failure
        rows.append((outcome, size(result.peak_bytes) if result.peak_bytes else "", settings))
    out.print()
    terminal.print_rows(out, rows)


@app.command("import")
def import_files(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Exports, or sweeps as CSV.")
    ],
    as_json: common.Json = False,
) -> None:
    """Add files to the bank. Importing the same runs twice adds them once."""
    from outpace.experience import sharing
    from outpace.experience.bank import open_bank

    studies = list({study.id: study for path in files for study in sharing.read(path)}.values())
    with open_bank(write=True) as bank:
        known = {listing.id for listing in bank.listings()}
        bank.put(studies)
    trials = sum(len(study.records) for study in studies)
    new = sum(study.id not in known for study in studies)
    if as_json:
        common.print_json(studies=[study.id for study in studies], trials=trials, new=new)
    else:
        print(
            f"Imported {count(trials, 'trial')}. Studies: {new} new, "
            f"{len(studies) - new} known already."
        )


@app.command()
def export(
    file: Annotated[
        Path | None, typer.Argument(help="Where to write. By default, standard output.")
    ] = None,
    study: Annotated[list[str] | None, typer.Option(help=f"Only this one. {_STUDY}")] = None,
    as_json: common.Json = False,
) -> None:
    """Write the bank as JSON, with no commands, paths or secrets."""
    from outpace.experience import sharing
    from outpace.experience.bank import open_bank

    with open_bank() as bank:
        ids = (
            [found for word in study for found in bank.named(word)]
            if study
            else [s.id for s in bank.listings()]
        )
        text = sharing.text([bank.study(study_id) for study_id in ids])
    if file is None or str(file) == "-":
        print(text, end="")
        return
    try:
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise OutpaceError(
            f"{file} cannot be written: {error.strerror}.", "Name a file in a folder of yours."
        ) from None
    if as_json:
        common.print_json(file=str(file), studies=ids)
    else:
        print(f"Wrote {len(ids)} of the bank's studies to {file}.")


@app.command()
def forget(
    studies: Annotated[list[str] | None, typer.Argument(metavar="STUDY...", help=_STUDY)] = None,
    everything: Annotated[bool, typer.Option("--all", help="Empty the bank.")] = False,
    as_json: common.Json = False,
) -> None:
    """Remove studies from the bank."""
    from outpace.experience.bank import open_bank

    if bool(studies) == everything:
        raise OutpaceError(
            "Say what to forget.", "Name studies from `outpace experience list`, or give --all."
        )
    with open_bank() as bank:
        ids = (
            [found for word in studies for found in bank.named(word)]
            if studies
            else [s.id for s in bank.listings()]
        )
        bank.forget(ids)
    if as_json:
        common.print_json(forgotten=ids)
    else:
        print(f"Forgot {len(ids)} of the bank's studies.")
