"""Times each winner of inference.py on its whole job, outside Outpace, and prints a table.

python benchmarks/inference_whole.py CHECKOUTS NAME...

Outpace judges a long job on a slice. This shows whether the whole job gains as much.
"""

import argparse
import json
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import outside
from inference_jobs import JOBS
from outside_jobs import Job


def seconds_of(job: Job, checkouts: Path, command: str, patch: str = "") -> float:
    """Return how long the command takes in a patched copy of the job's checkout."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "checkout")
        ignored = shutil.ignore_patterns(".git")
        shutil.copytree(outside.checkout_of(job, checkouts), copy, ignore=ignored)
        folder = copy / job.folder
        if patch:
            subprocess.run(["git", "apply"], input=patch, text=True, cwd=folder, check=True)
        variables = outside.variables_of(job, checkouts)
        started = time.monotonic()
        subprocess.run(
            command, shell=True, cwd=folder, env=variables, capture_output=True, check=True
        )
        return time.monotonic() - started


def main() -> None:
    known = {job.name: job for job in JOBS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkouts", type=Path, help="the folder of checkouts and their results")
    parser.add_argument("names", nargs="+", choices=known, help="the jobs to time")
    args = parser.parse_args()
    checkouts = args.checkouts.resolve()
    print("| Job | Baseline | Winner | Speedup |\n|---|---|---|---|")
    for job in map(known.get, args.names):
        found = json.loads((checkouts / "inference-results" / job.name / "result.json").read_text())
        before = seconds_of(job, checkouts, job.command)
        after = seconds_of(job, checkouts, found["command"], found["patch"])
        print(
            f"| {job.name} | {before:.0f} s | {after:.0f} s | {before / after:.2f}x |", flush=True
        )


if __name__ == "__main__":
    main()
