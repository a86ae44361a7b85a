"""Runs `outpace optimize` on unmodified public inference scripts, and prints a Markdown table.

python benchmarks/inference.py CHECKOUTS [--time 8m] [--environments FOLDER] [NAME...]

The jobs are listed in inference_jobs.py. docs/inference-benchmarks.md says how to fill CHECKOUTS.
"""

import argparse
import dataclasses
import json
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import outside
from inference_jobs import JOBS
from outside_jobs import Job

VOCABULARY_CACHE = "tiktoken-cache"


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
        found[job] = measure(job, checkouts, budget, kept)
        outside.keep(found[job], kept / "result.json")
        print(outside.row(job, found[job]), file=sys.stderr, flush=True)
    return found


def variables_of(job: Job, checkouts: Path) -> dict[str, str]:
    variables = outside.variables_of(job, checkouts)
    if (checkouts / VOCABULARY_CACHE).is_dir():
        variables["TIKTOKEN_CACHE_DIR"] = str(checkouts / VOCABULARY_CACHE)
    return variables


def measure(job: Job, checkouts: Path, budget: str, kept: Path) -> outside.Result:
    """Run Outpace on the job with an empty experience bank and an empty compile cache.

    The folder `kept` gets Outpace's progress, its journal and its reports.
    """
    folder = outside.checkout_of(job, checkouts) / job.folder
    words = [sys.executable, "-m", "outpace", "optimize", "--json", "--time", budget, "--"]
    variables = variables_of(job, checkouts)
    shutil.rmtree(kept / "state", ignore_errors=True)
    kept.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, (kept / "progress.txt").open("w") as progress:
        variables["OUTPACE_HOME"] = scratch
        variables["TORCHINDUCTOR_CACHE_DIR"] = f"{scratch}/compiled"
        started = time.monotonic()
        process = subprocess.Popen(
            [*words, job.command],
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=progress,
        )
        try:
            output, _ = process.communicate()
            seconds = time.monotonic() - started
        finally:
            process.terminate()
            process.wait()
            if (folder / outside.STATE).exists():
                shutil.move(folder / outside.STATE, kept / "state")
    if process.returncode < 0 or process.returncode > 128:  # ended by a signal
        raise KeyboardInterrupt
    outside.require_unmodified(job, checkouts)
    cause = f"Outpace crashed, with exit code {process.returncode}."
    found = json.loads(output) if output else {"result": "failed", "error": {"cause": cause}}
    return {**found, "seconds": seconds, "budget": f"--time {budget}"}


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
