"""Runs `outpace optimize` on unmodified public inference scripts, and prints a Markdown table.

python benchmarks/inference.py CHECKOUTS [--time 8m] [--environments FOLDER] [NAME...]

The jobs are listed in inference_jobs.py. docs/inference-benchmarks.md says how to fill CHECKOUTS.
"""

import argparse
import dataclasses
import shutil
import signal
import sys
from pathlib import Path

import outside
from inference_jobs import JOBS
from outside_jobs import Job


def set_old_state_aside(job: Job, checkouts: Path, kept: Path) -> None:
    """Move the `.outpace` folder of an earlier run to `kept`, so that this run starts afresh."""
    old = outside.checkout_of(job, checkouts) / job.folder / outside.STATE
    if old.exists():
        aside = kept / "earlier-state"
        shutil.rmtree(aside, ignore_errors=True)
        kept.mkdir(parents=True, exist_ok=True)
        shutil.move(old, aside)
        print(f"Moved {old} to {aside}.", file=sys.stderr)


def run(jobs: list[Job], checkouts: Path, budget: str, results: Path) -> dict[Job, outside.Result]:
    """Measure every job, and replace what the folder `results` holds for it."""
    for job in jobs:
        set_old_state_aside(job, checkouts, results / job.name)
        outside.require_ready(job, checkouts)
    found = {}
    for job in jobs:
        kept = results / job.name
        (kept / "result.json").unlink(missing_ok=True)
        found[job] = outside.measure(job, checkouts, ["--time", budget], kept, retimes=False)
        outside.keep(found[job], kept / "result.json")
        print(outside.row(job, found[job]), file=sys.stderr, flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkouts", type=Path, help="the folder of checkouts")
    parser.add_argument("names", nargs="*", help="the jobs to run (default: all)")
    parser.add_argument("--time", default="8m", help="Outpace's --time for each job (default: 8m)")
    parser.add_argument(
        "--environments", type=Path, help="the folder of virtual environments (default: CHECKOUTS)"
    )
    parser.add_argument(
        "--results", type=Path, help="where results are kept (default: CHECKOUTS/inference-results)"
    )
    args = parser.parse_intermixed_args()
    known = {job.name: job for job in JOBS}
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"no job is named {', '.join(unknown)}. The jobs are: {', '.join(known)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    checkouts = args.checkouts.resolve()
    environments = (args.environments or checkouts).resolve()
    jobs = [
        dataclasses.replace(job, environment=str(environments / job.environment))
        for job in map(known.get, args.names or known)
    ]
    results = args.results or checkouts / "inference-results"
    try:
        print(outside.table(run(jobs, checkouts, args.time, results)))
    except outside.NotReady as problem:
        sys.exit(str(problem))
    except KeyboardInterrupt:
        sys.exit(f"Stopped. The results of the finished jobs are in {results}.")


if __name__ == "__main__":
    main()
