"""Runs `outpace optimize` on unmodified public jobs, and prints the results as a Markdown table.

python benchmarks/outside.py CHECKOUTS [--minutes N] [--rivals] [NAME...]

The jobs are listed in outside_jobs.py. docs/outside.md says how to fill CHECKOUTS.
"""

import argparse
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from outside_jobs import JOBS, Job

Result = dict[str, Any]
"""The JSON of `outpace optimize`, with the `seconds` that it took and the `budget` that it had."""

STATE = ".outpace"
SIDES = {"outpace": "Outpace", "compile": "`torch.compile` alone", "optuna": "Optuna"}


class NotReady(Exception):
    """The job's checkout or environment is not as the benchmark needs it."""


def git(checkout: Path, *words: str) -> str:
    done = subprocess.run(["git", "-C", checkout, *words], capture_output=True, text=True)
    if done.returncode:
        raise NotReady(f"git cannot read {checkout}: {done.stderr.strip()}")
    return done.stdout.strip()


def checkout_of(job: Job, checkouts: Path) -> Path:
    return checkouts / (job.checkout or job.repo.partition("/")[2])


def require_unmodified(job: Job, checkouts: Path) -> None:
    """Raise unless the checkout is at the job's commit. Files may be absent, but not changed."""
    checkout = checkout_of(job, checkouts)
    head = git(checkout, "rev-parse", "HEAD")
    if head != job.commit:
        raise NotReady(f"{checkout} is at {head}. Check out {job.commit} of {job.repo}.")
    changed = git(checkout, "diff", "--name-only", "--no-renames", "--diff-filter=d", "HEAD")
    if modified := [path for path in changed.splitlines() if path not in job.data_files]:
        raise NotReady(f"{checkout} has modified files: {', '.join(modified)}. Restore them.")


def require_ready(job: Job, checkouts: Path) -> None:
    require_unmodified(job, checkouts)
    if not (checkouts / job.environment / "bin/python").exists():
        raise NotReady(f"{checkouts / job.environment} is no virtual environment. Create it.")
    for name in (STATE, "outpace.yaml"):
        if (earlier := checkout_of(job, checkouts) / job.folder / name).exists():
            raise NotReady(f"{earlier} is left from an earlier run. Remove it.")


def variables_of(job: Job, checkouts: Path) -> dict[str, str]:
    """Return this process's environment variables, with the job's virtual environment active."""
    environment = checkouts / job.environment
    vocabularies = checkouts / "tiktoken-cache"
    return {
        **os.environ,
        **({"TIKTOKEN_CACHE_DIR": str(vocabularies)} if vocabularies.is_dir() else {}),
        "PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "VIRTUAL_ENV": str(environment),
    }


def retime(folder: Path, variables: dict[str, str], kept: Path, rivals: bool) -> Result:
    """Run retiming.py on the run that Outpace has just made in the folder."""
    script = Path(__file__).resolve().with_name("retiming.py")
    with (kept / "retiming.txt").open("w") as progress:
        done = subprocess.run(
            [sys.executable, script, *["--rivals"] * rivals],
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=progress,
        )
    if done.returncode:
        print(f"The winners were not timed again. See {kept / 'retiming.txt'}.", file=sys.stderr)
        return {}
    return json.loads(done.stdout)


def measure(
    job: Job,
    checkouts: Path,
    budget: list[str],
    kept: Path,
    verb: str = "optimize",
    rivals: bool = False,
    retimes: bool = True,
) -> Result:
    """Run Outpace on the job with an empty experience bank and an empty compile cache.

    The folder `kept` gets Outpace's progress, its journal and its reports.
    """
    folder = checkout_of(job, checkouts) / job.folder
    words = [sys.executable, "-m", "outpace", verb, "--json", *budget, "--", job.command]
    shutil.rmtree(kept / "state", ignore_errors=True)  # of an interrupted run
    kept.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, (kept / "progress.txt").open("w") as progress:
        variables = {
            **variables_of(job, checkouts),
            "OUTPACE_HOME": scratch,
            "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/compiled",
        }
        started = time.monotonic()
        process = subprocess.Popen(
            words,
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=progress,
        )
        try:
            output, _ = process.communicate()
            seconds = time.monotonic() - started
            found = json.loads(output) if output else {}
            if retimes and verb == "optimize" and found and has_verdict(found):
                found |= retime(folder, variables, kept, rivals)
        finally:
            process.terminate()
            process.wait()
            if (folder / STATE).exists():
                shutil.move(folder / STATE, kept / "state")
    if process.returncode < 0 or process.returncode > 128:  # ended by a signal
        raise KeyboardInterrupt
    require_unmodified(job, checkouts)
    crash = {
        "result": "failed",
        "error": {"cause": f"Outpace crashed, with exit code {process.returncode}."},
    }
    return {
        **(found or crash),
        "seconds": seconds,
        "budget": " ".join(budget),
    }


def has_verdict(result: Result) -> bool:
    return "error" not in result and result["result"] in ("same", "different")


def has_gain(result: Result) -> bool:
    return result["result"] == "same" and result["speed"] == "faster"


def cause(result: Result) -> str:
    """Say why a job has no gain or no verdict."""
    if "error" in result:
        return result["error"]["cause"]
    if has_gain(result):
        return ""
    if result["result"] != "same":
        return " ".join(result["summary"][1:2])
    statuses = Counter(trial["status"] for trial in result["trials"])
    words = {"kept": "faster but not confirmed", "no_gain": "no faster"}
    counts = ", ".join(
        f"{number} {words.get(status, status)}" for status, number in statuses.items()
    )
    tried = f"Trials: {counts}." if counts else "No trial ran."
    return tried + ("" if result["complete"] else " The time ran out.")


def with_interval(speedup: dict[str, float]) -> str:
    return "{estimate:.2f}x ({low:.2f} to {high:.2f})".format(**speedup)


def changes(result: Result) -> str:
    return ", ".join(
        change["name"] if change["kind"] == "patch" else f"{change['name']}={change['after']}"
        for change in result.get("changes", [])
    )


def table_line(cells: list[str]) -> str:
    return "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in cells) + " |"


def row(job: Job, result: Result) -> str:
    verdict = result["result"] if has_verdict(result) else "none"
    speedup = "no gain" if has_verdict(result) else ""
    if has_gain(result):
        verdict += f" ({result['level']})"
        speedup = with_interval(result["speedup"])
    cells = [
        job.name,
        job.kind,
        verdict,
        speedup,
        f"{result['seconds'] / 60:.1f}",
        changes(result),
        cause(result),
    ]
    return table_line(cells)


def counted(side: str, found: Result) -> float:
    """Return what a figure counts for in a mean. Outpace's must be sure, and a rival's need not."""
    is_unsure = side == "outpace" and found.get("low", 0) <= 1
    return 1 if is_unsure else max(1, found.get("estimate", 1))


def shown(side: str, found: Result) -> str:
    """Return a figure's text. A rival has too few pairs for an interval that says anything."""
    if "why" in found:
        return found["why"]
    return with_interval(found) if side == "outpace" else f"{found['estimate']:.2f}x"


def sides_table(results: dict[Job, Result]) -> str:
    """Return each side's speedups, also with the allocator's variable set for all."""
    sides = list(SIDES) if any("rivals" in found for found in results.values()) else ["outpace"]
    columns = [(part, side) for part in ("rivals", "allocator") for side in sides]
    titles = [SIDES[side] + ", allocator set" * (part == "allocator") for part, side in columns]
    lines = [table_line(["Job", *titles]), "|---" * (1 + len(columns)) + "|"]
    gains = []
    for job, result in results.items():
        cells = [result.get(part, {}).get(side, {"why": "not measured"}) for part, side in columns]
        cells[0] = result["speedup"] if has_gain(result) else {"why": "no gain"}
        by_side = [(side, cell) for (_, side), cell in zip(columns, cells, strict=True)]
        lines.append(table_line([job.name, *(shown(*each) for each in by_side)]))
        gains.append([counted(*each) for each in by_side])
    means = (f"{statistics.geometric_mean(column):.2f}x" for column in zip(*gains, strict=True))
    return "\n".join([*lines, table_line(["geometric mean", *means])])


def table(results: dict[Job, Result]) -> str:
    found = list(results.values())
    mean = statistics.geometric_mean(
        result["speedup"]["estimate"] if has_gain(result) else 1 for result in found
    )
    budgets = " or ".join(sorted({f"`{result['budget']}`" for result in found}))
    lines = [
        "| Job | Kind | Verdict | Speedup (95% interval) | Minutes | Changes | Cause of no gain |",
        "|---|---|---|---|---|---|---|",
        *(row(job, result) for job, result in results.items()),
        "",
        f"Of {len(found)} jobs, {sum(map(has_verdict, found))} got a verdict "
        f"and {sum(map(has_gain, found))} a gain, "
        f"in {sum(result['seconds'] for result in found) / 60:.0f} minutes under {budgets}. "
        f"The geometric mean is {mean:.2f}x, counting each job without a gain as 1.",
    ]
    return "\n".join(lines)


def keep(result: Result, path: Path) -> None:
    """Write the result so that an interruption leaves all of it or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(result, indent=2) + "\n")
    partial.replace(path)


def run(
    jobs: list[Job], checkouts: Path, budget: list[str], results: Path, rivals: bool = False
) -> dict[Job, Result]:
    """Measure each job that has no result yet in the folder `results`, and return all results."""
    paths = {job: results / job.name / "result.json" for job in jobs}
    pending = [job for job in jobs if not paths[job].exists()]
    for job in pending:
        require_ready(job, checkouts)
    for job in pending:
        result = measure(job, checkouts, budget, paths[job].parent, rivals=rivals)
        keep(result, paths[job])
        print(row(job, result), file=sys.stderr, flush=True)
    return {job: json.loads(path.read_text()) for job, path in paths.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "checkouts", type=Path, help="the folder of checkouts and virtual environments"
    )
    parser.add_argument("names", nargs="*", help="the jobs to run (default: all)")
    parser.add_argument(
        "--minutes", type=float, default=5, help="Outpace's --time for each job (default: 5)"
    )
    parser.add_argument(
        "--trials", type=int, help="Outpace's --trials for each job (default: Outpace's own)"
    )
    parser.add_argument(
        "--results", type=Path, help="where results are kept (default: CHECKOUTS/results)"
    )
    parser.add_argument(
        "--rivals", action="store_true", help="also measure torch.compile alone, and Optuna"
    )
    args = parser.parse_intermixed_args()
    known = {job.name: job for job in JOBS}
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"no job is named {', '.join(unknown)}. The jobs are: {', '.join(known)}")
    budget = ["--time", f"{args.minutes:g}m"]
    if args.trials is not None:
        budget += ["--trials", str(args.trials)]
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    checkouts = args.checkouts.resolve()
    jobs = [known[name] for name in args.names or known]
    results = args.results or checkouts / "results"
    try:
        found = run(jobs, checkouts, budget, results, args.rivals)
        print(table(found), sides_table(found), sep="\n\n")
    except NotReady as problem:
        sys.exit(str(problem))
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on with the jobs that have no result yet.")


if __name__ == "__main__":
    main()
