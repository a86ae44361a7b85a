"""Prints which late events the judge reaches in each unmodified public job, as a Markdown table.

python benchmarks/outside_coverage.py CHECKOUTS [--minutes N] [NAME...]

Each job is compared with itself under one more environment variable, so the verdict must be `same`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from outside import STATE, checkout_of, require_ready
from outside_jobs import JOBS, Job

CHECKS = ("late_updates", "evaluation", "saves", "resumes")
WORDS = {"not_applicable": "none", "unchecked": "not covered"}


def row(job: Job, checkouts: Path, minutes: float) -> str:
    require_ready(job, checkouts)
    folder = checkout_of(job, checkouts) / job.folder
    path = f"{checkouts / job.environment / 'bin'}{os.pathsep}{os.environ['PATH']}"
    sides = ["--baseline", job.command, "--candidate", f"UNUSED=1 {job.command}"]
    flags = ["--checks-only", "--steps", "5", "--time", f"{minutes}m", "--json"]
    started = time.monotonic()
    try:
        done = subprocess.run(
            [sys.executable, "-m", "outpace", "compare", *sides, *flags],
            cwd=folder,
            env={**os.environ, "PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
        )
    finally:
        shutil.rmtree(folder / STATE, ignore_errors=True)
    result = json.loads(done.stdout)
    checks = [check for name in CHECKS for check in result["checks"] if check["name"] == name]
    statuses = [WORDS.get(check["status"], check["status"]) for check in checks]
    gaps = [check["detail"] for check in checks if check["status"] in ("fail", "unchecked")]
    gaps += [result["error"]["cause"]] if "error" in result else []
    seconds = f"{time.monotonic() - started:.0f}"
    cells = [f"`{job.name}`", result["result"], *(statuses or [""] * len(CHECKS)), seconds]
    return f"| {' | '.join(cells)} | {'; '.join(gaps)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", type=Path)
    parser.add_argument("--minutes", type=float, default=10, help="the limit for each job")
    parser.add_argument("names", nargs="*", help="run only these jobs")
    args = parser.parse_intermixed_args()
    print(f"| Job | Verdict | {' | '.join(CHECKS)} | Seconds | Why not |")
    print("|---" * (len(CHECKS) + 4) + "|")
    for job in JOBS:
        if not args.names or job.name in args.names:
            print(row(job, args.checkouts.resolve(), args.minutes), flush=True)


if __name__ == "__main__":
    main()
