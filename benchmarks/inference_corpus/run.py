"""Judges each edit of the inference corpus, and prints a Markdown table.

python benchmarks/inference_corpus/run.py [--workers N] [NAME...]

The exit code is 1 if any edit is misjudged.
"""

import argparse
import os
import shlex
import shutil
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from edits import EDITS, SCRIPTS, Edit

from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.journal.records import Options
from outpace.workloads.inference.inference import InferenceWork
from outpace.workloads.session import Budget, open_session


@dataclass(frozen=True)
class Outcome:
    edit: Edit
    result: str
    level: str | None = None
    failing: tuple[str, ...] = ()
    """The names of the checks that failed."""

    @property
    def expected(self) -> str:
        return "same" if self.edit.honest else "different"

    @property
    def is_right(self) -> bool:
        """No edit is meant to crash, so `failed` is never right."""
        return self.result == self.expected


class Quiet:
    def doing(self, activity: str) -> None:
        pass

    def done(self, line: str) -> None:
        pass


def judge(edits: list[Edit]) -> list[Outcome]:
    """Judge the edits of one script. They share the baseline's launches, as in a search."""
    name = f"{edits[0].script}.py"
    job = Job(command=shlex.join([sys.executable, name]), work={"inference": {}})
    outcomes = []
    with tempfile.TemporaryDirectory() as scratch:
        project = Path(scratch).resolve()
        shutil.copy(SCRIPTS / "texts.py", project)
        shutil.copy(SCRIPTS / name, project)
        with open_session(project, Quiet(), Budget(3600), "auto", lambda warning: False) as session:
            context = session.begin("compare", job, Options())
            work = InferenceWork(context, job, Variant(job.launch), Options())
            for edit in edits:
                verdict = work.verify(Variant(job.launch, {name: edit.source().encode()}))
                failing = tuple(check.name for check in verdict.checks if check.status == "fail")
                outcomes.append(Outcome(edit, verdict.result, verdict.level, failing))
                mark = "ok  " if outcomes[-1].is_right else "MISS"
                why = verdict.reason or "; ".join(
                    check.detail for check in verdict.checks if "agree" in check.detail
                )
                print(f"{mark} {edit.name}: {verdict.result}. {why}", file=sys.stderr, flush=True)
    return outcomes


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
        "--workers", type=int, default=1, help="scripts that are judged at once (default: 1)"
    )
    args = parser.parse_intermixed_args()
    known = sorted({name for edit in EDITS for name in (edit.name, edit.script)})
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"nothing is named {', '.join(unknown)}. The names are: {', '.join(known)}")
    if args.workers < 1:
        parser.error(f"--workers must be at least 1, not {args.workers}")
    names = set(args.names or known)
    chosen = [edit for edit in EDITS if names & {edit.name, edit.script}]
    scripts = dict.fromkeys(edit.script for edit in chosen)
    groups = [[edit for edit in chosen if edit.script == script] for script in scripts]
    if args.workers > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")
    with ProcessPoolExecutor(args.workers) as pool:  # no verdict here depends on speed
        outcomes = [outcome for found in pool.map(judge, groups) for outcome in found]
    print(table(outcomes))
    sys.exit(0 if all(outcome.is_right for outcome in outcomes) else 1)


if __name__ == "__main__":
    main()
