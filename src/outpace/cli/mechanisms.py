from outpace.cli import common


def mechanisms(
    words: common.Words = None,
    time: common.Time = common.DEFAULT_TIME,
    isolation: common.Isolation = common.IsolationName.auto,
    as_json: common.Json = False,
) -> None:
    """List the known ways to make a job faster or smaller.

    With a command, say which apply to it.
    """
    from outpace.experience import catalogue
    from outpace.job.command import Command
    from outpace.report import terminal

    known = catalogue.mechanisms()
    found = dict[str, tuple[bool, str]]()
    if words:
        from outpace.operations.mechanisms import standings

        with common.session(time, isolation) as session:
            found = standings(session, Command.from_words(words))
    if as_json:
        listed = [
            {
                "name": name,
                **entry.model_dump(include={"area", "summary", "kind", "level", "spellings"}),
                "requirements": entry.model_dump(
                    include={"devices", "ranks", "libc", "package", "needs"}
                ),
                "prior": {
                    **entry.model_dump(include={"time", "time_on_cpu", "phase", "memory"}),
                    "source": "model-written estimate",
                },
                **dict(zip(("applies", "why"), found.get(name, (None, None)), strict=True)),
            }
            for name, entry in known.items()
        ]
        common.print_json(mechanisms=listed)
        return
    tables: dict[str, list[tuple[str, ...]]] = {"Applies": []}
    for name, entry in known.items():
        if found:
            applies, text = found[name]
            heading = "Applies" if applies else "Does not apply"
        else:
            text = entry.summary
            heading = entry.area.capitalize()
        tables.setdefault(heading, []).append((name, entry.level, text))
    terminal.print_tables(
        terminal.console(), {heading: rows for heading, rows in tables.items() if rows}
    )
