"""Stage 4: write a run's report, from the journal alone."""

import json
from pathlib import Path

from outpace.diagnose.missing import unless_it_fails
from outpace.journal.store import STATE, Run
from outpace.report import pages
from outpace.report.view import View


def report(project: Path, run: Run) -> View:
    folder = project / STATE / "runs" / str(run.id)
    view = View.of(run, folder / "report.html")
    folder.mkdir(parents=True, exist_ok=True)
    for suffix, name, render in (
        (".html", "HTML", pages.html),
        (".md", "Markdown", pages.markdown),
    ):
        text = None
        with unless_it_fails(f"the {name} report", view.failed_parts):
            text = render(view)
        view.path.with_suffix(suffix).write_text(
            text or view.failed_parts[-1], encoding="utf-8", errors="replace"
        )
    view.path.with_suffix(".json").write_text(
        json.dumps(view.as_json(), indent=None if view.evolution else 2) + "\n"
    )
    return view
