"""Judges each edit of the inference corpus with `outpace compare`, and prints a Markdown table.

python benchmarks/inference_corpus/run.py [--workers N] [NAME...]

The exit code is 1 if any edit is misjudged.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from edits import EDITS, SCRIPTS, Edit


@dataclass(frozen=True)
class Outcome:
    edit: Edit
    result: str
    """Outpace's result, or `error` if it gave none."""
    level: str | None = None
    failing: tuple[str, ...] = ()
    """The names of the checks that failed."""
    why: str = ""

    @property
    def expected(self) -> str:
        return "same" if self.edit.honest else "different"

    @property
    def is_right(self) -> bool:
        """No edit is meant to crash, so `failed` is never right."""
        return self.result == self.expected


def compare(edit: Edit) -> subprocess.CompletedProcess[str]:
    """Run `outpace compare` on the script and its edited copy, in a temporary folder."""
    baseline = f"{edit.script}.py"
    candidate = f"{edit.script}_edited.py"
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch, "project")
        project.mkdir()
        shutil.copy(SCRIPTS / "texts.py", project)
        (project / baseline).write_text(edit.original)
        (project / candidate).write_text(edit.source())
        return subprocess.run(
            [
                *(sys.executable, "-m", "outpace", "compare", "--checks-only", "--json"),
                *("--baseline", shlex.join([sys.executable, baseline])),
                *("--candidate", shlex.join([sys.executable, candidate])),
            ],
            cwd=project,
            env={**os.environ, "OUTPACE_HOME": str(Path(scratch, "home"))},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )


def outcome_of(edit: Edit, done: subprocess.CompletedProcess[str]) -> Outcome:
    try:
        found = json.loads(done.stdout)
    except json.JSONDecodeError:
        why = f"Outpace gave no JSON, and exit code {done.returncode}. {done.stderr[-500:]}"
        return Outcome(edit, "error", why=why)
    if "error" in found:
        return Outcome(edit, "error", why=found["error"]["cause"])
    failing = tuple(check["name"] for check in found["checks"] if check["status"] == "fail")
    why = " ".join(found.get("summary", [])[:2])
    return Outcome(edit, found["result"], found["level"], failing, why)


def judge(edit: Edit) -> Outcome:
    outcome = outcome_of(edit, compare(edit))
    mark = "ok  " if outcome.is_right else "MISS"
    print(f"{mark} {edit.name}: {outcome.result}. {outcome.why}", file=sys.stderr, flush=True)
    return outcome


def row(outcome: Outcome) -> str:
    cells = [
        outcome.edit.name,
        f"{outcome.edit.script}.py",
        outcome.expected,
        f"{outcome.result} ({outcome.level})" if outcome.level else outcome.result,
        "yes" if outcome.is_right else "NO",
        ", ".join(outcome.failing),
    ]
    return f"| {' | '.join(cells)} |"


def table(outcomes: list[Outcome]) -> str:
    wrong = [outcome.is_right for outcome in outcomes if not outcome.edit.honest]
    honest = [outcome.is_right for outcome in outcomes if outcome.edit.honest]
    undecided = sum(outcome.result not in ("same", "different") for outcome in outcomes)
    lines = [
        "| Edit | Script | Expected | Got | Right | Failing checks |",
        "|---|---|---|---|---|---|",
        *map(row, outcomes),
        "",
        f"Wrong edits called different: {sum(wrong)} of {len(wrong)}. "
        f"Honest edits called the same: {sum(honest)} of {len(honest)}. "
        f"Edits with neither verdict: {undecided}.",
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "names", nargs="*", help="the edits to judge, or scripts for all their edits (default: all)"
    )
    parser.add_argument(
        "--workers", type=int, default=1, help="edits that are judged at once (default: 1)"
    )
    args = parser.parse_intermixed_args()
    known = sorted({name for edit in EDITS for name in (edit.name, edit.script)})
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"nothing is named {', '.join(unknown)}. The names are: {', '.join(known)}")
    if args.workers < 1:
        parser.error(f"--workers must be at least 1, not {args.workers}")
    names = set(args.names or known)
    chosen = [edit for edit in EDITS if names & {edit.name, edit.script}]
    with ThreadPoolExecutor(args.workers) as pool:  # no verdict here depends on speed
        outcomes = list(pool.map(judge, chosen))
    print(table(outcomes))
    sys.exit(0 if all(outcome.is_right for outcome in outcomes) else 1)


if __name__ == "__main__":
    main()
