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
    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else Segment(printable(segment.text), segment.style)


def console(stderr: bool = False) -> Console:
    """Text from jobs and users is never markup or a control code, and a command is never broken over lines."""
    return _Terminal(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def print_rows(out: Console, rows: Iterable[tuple[str, ...]]) -> None:
    rows = list(rows)
    table = Table.grid(padding=(0, 2))
    for column in range(len(rows[0])):
        table.add_column(overflow="fold", style="dim" if column == 0 else "")
    for row in rows:
        table.add_row(*(Text("  " * (column == 0) + printable(cell)) for column, cell in enumerate(row)))
    out.print(table)


def print_tables(out: Console, tables: dict[str, list[tuple[str, ...]]]) -> None:
    for heading, rows in tables.items():
        out.print(f"\n{heading}", style="bold")
        print_rows(out, rows)


def print_report(view: View) -> None:
    out, outcome = console(), view.outcome
    out.print(view.headline, style=_TONES[view.tone])
    out.print("\n".join(view.why))
    if view.next_step:
        out.print(f"\n{view.next_step}\n\n  {outcome.command}\n")
        changes = [view.change_row(change) for change in outcome.changes]
        print_rows(
            out,
            [
                (place, f"{before} -> {after if len(after) < 40 else 'set'}" if before else after, gain)
                for place, before, after, gain in changes
            ],
        )
    if learnt := [row for row in view.learnt if row[0] not in ("Experience", "Advice held")]:
        out.print()
        print_rows(out, learnt)
    if view.evolution and outcome.changes and view.evolution.gains:
        print_tables(out, {"Gain by direction, from trials": [*view.evolution.gain_rows]})
    if not outcome.changes and view.profile and view.profile.findings:
        print_tables(out, {"The profile found": profile_text.finding_rows(view.profile.findings[:3])})
    if outcome.findings and (used := outcome.findings.experience):
        out.print(f"\nExperience used: {count(sum(s.trials for s in used), 'trial')}, first from {used[0].name}")
    statuses = Counter(view.status(check) for check in outcome.checks)
    out.print("\nChecks: " + ", ".join(f"{number} {status}" for status, number in statuses.items()))
    blocking = [check for check in outcome.checks if check.blocks]
    if blocking and outcome.result != "failed":
        print_rows(out, [(check.name, view.status(check), check.detail) for check in blocking])
    out.print(f"Report: {view.path}")
