"""The terminal report: verdict, why, what to do next, then evidence."""

from collections import Counter
from collections.abc import Iterable

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from outpace.report import profile_text
from outpace.report.view import View
from outpace.text import printable
from outpace.units import count

_TONES = {"good": "bold green", "bad": "bold red", "plain": "bold"}


class _Terminal(Console):
    def render(
        self, renderable: RenderableType, options: ConsoleOptions | None = None
    ) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else Segment(printable(segment.text), segment.style)


def console(stderr: bool = False) -> Console:
    """Return a console that prints text from jobs and users safely.

    Such text is never markup or a control code, and a command is never broken over lines.
    """
    return _Terminal(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_rows(out: Console, rows: Iterable[tuple[str, ...]]) -> None:
    rows = list(rows)
    table = Table.grid(padding=(0, 2))
    for column in range(len(rows[0])):
        table.add_column(overflow="fold", style="dim" if column == 0 else "")
    for row in rows:
        cells = [printable(cell) for cell in row]
        cells[0] = "  " + cells[0]
        table.add_row(*map(Text, cells))
    out.print(table)


def print_tables(out: Console, tables: dict[str, list[tuple[str, ...]]]) -> None:
    for heading, rows in tables.items():
        out.print(f"\n{heading}", style="bold")
        print_rows(out, rows)


def print_report(view: View) -> None:
    out = console()
    outcome = view.outcome
    out.print(view.headline, style=_TONES[view.tone])
    out.print("\n".join(view.why))
    if view.next_step:
        out.print(f"\n{view.next_step}\n\n  {outcome.command}\n")
        rows = []
        for passed_as, before, after, gain in map(view.change_row, outcome.changes):
            short = after if len(after) < 40 else "set"
            rows.append((passed_as, f"{before} -> {short}" if before else after, gain))
        print_rows(out, rows)
    if learnt := view.learnt:
        out.print()
        print_rows(out, learnt)
    if view.evolution and outcome.changes and view.evolution.gains:
        print_tables(out, {"Gain by direction, from trials": [*view.evolution.gain_rows]})
    if findings := view.remaining_findings[:3]:
        heading = "The baseline's profile also found" if outcome.changes else "The profile found"
        print_tables(out, {heading: profile_text.finding_rows(findings)})
    if outcome.findings and (used := outcome.findings.experience):
        trials = count(sum(s.trials for s in used), "trial")
        out.print(f"\nExperience used: {trials}, first from {used[0].name}")
    statuses = Counter(view.status(check) for check in outcome.checks)
    out.print("\nChecks: " + ", ".join(f"{number} {status}" for status, number in statuses.items()))
    blocking = [check for check in outcome.checks if check.blocks]
    if blocking and outcome.result != "failed":
        print_rows(out, [(check.name, view.status(check), check.detail) for check in blocking])
    out.print(f"Report: {view.path}")
