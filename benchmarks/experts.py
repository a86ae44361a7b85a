"""Sets Outpace's gain beside that of a public commit which sped the same job up.

python benchmarks/experts.py CHECKOUTS [--minutes N] [--results FOLDER] [NAME...]

The pairs are listed in expert_pairs.py and expert_pairs_set_aside.py. docs/experts.md says how to
fill CHECKOUTS.
"""

import argparse
import contextlib
import json
import math
import os
import shlex
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import outside
from expert_pairs import PAIRS, Pair
from expert_pairs_set_aside import SET_ASIDE
from outside import NotReady, Result
from outside_jobs import Job

from outpace.experience.catalogue import mechanisms
from outpace.verify import timing

PARTS = ("expert", "expert-allocator", "profile", "optimize")
FIRST_FINDINGS = 3
ROUNDS = 4
TIMER = Path(__file__).resolve().with_name("update_timer.py")

Figures = dict[str, Result]
"""What has been measured of one pair, by part."""


@dataclass(frozen=True)
class Setup:
    checkouts: Path
    results: Path
    timings: Path
    minutes: float = 5
    parts: tuple[str, ...] = PARTS

    def path(self, pair: Pair, part: str) -> Path:
        if part.startswith("expert"):
            return self.timings / f"{pair.name}{part.removeprefix('expert')}.json"
        return self.results / pair.name / part / "result.json"


def with_allocator(job: Job) -> Job:
    """Return the job with the variable that makes glibc keep freed memory."""
    variables = mechanisms()["keep_freed_memory"].variable
    prefix = "".join(f"{name}={shlex.quote(value)} " for name, value in variables.items())
    return replace(job, command=prefix + job.command)


def update_seconds(pair: Pair, job: Job, checkouts: Path) -> float:
    """Time one fresh process. It runs in a copy, so what it writes cannot affect a later run."""
    with tempfile.TemporaryDirectory() as scratch:
        copy, seconds, log = (Path(scratch, name) for name in ("job", "seconds", "log"))
        shutil.copytree(
            outside.checkout_of(job, checkouts),
            copy,
            symlinks=True,
            ignore=shutil.ignore_patterns(".git"),
        )
        timer = shlex.join(map(str, ["python", TIMER, seconds, pair.warmup, pair.updates]))
        with log.open("w") as output:
            process = subprocess.Popen(
                job.command.replace("python", timer, 1),
                shell=True,
                cwd=copy,
                env=outside.variables_of(job, checkouts),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the job's loader workers too
            process.wait()
        if not seconds.exists():
            last_lines = "\n".join(log.read_text(errors="replace").splitlines()[-10:])
            raise NotReady(f"{job.checkout} could not be timed:\n{last_lines}")
        return float(seconds.read_text())


def time_expert(pair: Pair, setup: Setup, allocator: bool) -> Result:
    """Time both commits in rounds of one process each. They take turns to go first."""
    before, after = map(with_allocator, pair.jobs) if allocator else pair.jobs
    seconds: dict[Job, list[float]] = {before: [], after: []}
    for number in range(ROUNDS):
        for job in (after, before) if number % 2 else (before, after):
            seconds[job].append(update_seconds(pair, job, setup.checkouts))
    speedups = [old / new for old, new in zip(seconds[before], seconds[after], strict=True)]
    speedup = timing.interval(speedups, planned=ROUNDS)
    assert speedup is not None
    return {"speedup": dict(speedup), "before": seconds[before], "after": seconds[after]}


def measure(pair: Pair, part: str, setup: Setup) -> Result:
    if part.startswith("expert"):
        return time_expert(pair, setup, allocator=part != "expert")
    before, _ = pair.jobs
    budget = ["--time", f"{setup.minutes:g}m"] if part == "optimize" else []
    return outside.measure(before, setup.checkouts, budget, setup.path(pair, part).parent, part)


def figures_of(pair: Pair, setup: Setup) -> Figures:
    paths = {part: setup.path(pair, part) for part in PARTS}
    return {part: json.loads(path.read_text()) for part, path in paths.items() if path.exists()}


def run(pairs: list[Pair], setup: Setup) -> dict[Pair, Figures]:
    """Measure each part of each pair that has no result yet, and return all results."""
    pending = {
        pair: parts
        for pair in pairs
        if (parts := [part for part in setup.parts if not setup.path(pair, part).exists()])
    }
    for pair in pending:
        for job in pair.jobs:
            outside.require_ready(job, setup.checkouts)
    for pair, parts in pending.items():
        for part in parts:
            outside.keep(measure(pair, part, setup), setup.path(pair, part))
        print(row(pair, figures_of(pair, setup)), file=sys.stderr, flush=True)
    return {pair: figures_of(pair, setup) for pair in pairs}


def share(figures: Figures) -> float | None:
    """Return log(Outpace's speedup) / log(the expert's), or None if the expert's is in doubt."""
    if not figures.keys() >= {"expert", "optimize"} or figures["expert"]["speedup"]["low"] <= 1:
        return None
    if not outside.has_gain(figures["optimize"]):
        return 0.0
    ours, theirs = (figures[part]["speedup"]["estimate"] for part in ("optimize", "expert"))
    return math.log(ours) / math.log(theirs)


def allocator_figures(figures: Figures) -> Figures:
    """Return the figures that were measured with the allocator's variable set for all sides."""
    if "expert-allocator" not in figures or "optimize" not in figures:
        return {}
    ours = figures["optimize"].get("allocator", {}).get("outpace", {})
    speed = {"speed": "faster" if ours.get("low", 0) > 1 else None, "speedup": ours}
    return {"expert": figures["expert-allocator"], "optimize": figures["optimize"] | speed}


def rank(pair: Pair, profile: Result) -> int | None:
    """Return which of the first findings names a line that the commit sped up, counting from 1."""
    findings = profile.get("findings", [])[:FIRST_FINDINGS]
    hits = (number for number, found in enumerate(findings, 1) if pair.sped_up(found["place"]))
    return next(hits, None)


def row(pair: Pair, figures: Figures) -> str:
    expert, profile, optimized = map(figures.get, ("expert", "profile", "optimize"))
    update = theirs = ours = line = changes = ""
    if expert:
        update = f"{1000 * statistics.geometric_mean(expert['before']):.0f}"
        theirs = outside.with_interval(expert["speedup"])
    if profile:
        number = rank(pair, profile)
        line = f"finding {number}" if number else "no profile" if "error" in profile else "no"
    if optimized and outside.has_gain(optimized):
        ours, changes = outside.with_interval(optimized["speedup"]), outside.changes(optimized)
    elif optimized:
        ours = "no gain" if outside.has_verdict(optimized) else "no verdict"
        changes = outside.cause(optimized)
    part = share(figures)
    cells = [pair.name, update, theirs, ours, "" if part is None else f"{part:.2f}", line]
    # What Outpace changed would hint at what the commit of a pair that is set aside did.
    return outside.table_line([*cells, "not shown" if changes and pair in SET_ASIDE else changes])


def summary(results: dict[Pair, Figures]) -> str:
    sentences = []
    shares = {pair.name: share(found) for pair, found in results.items() if "optimize" in found}
    if known := [value for value in shares.values() if value is not None]:
        sentences.append(
            f"The mean share is {statistics.mean(known):.2f} over {len(known)} pairs, or "
            f"{statistics.mean(min(value, 1) for value in known):.2f} if none counts for over 1."
        )
    if unknown := [name for name, value in shares.items() if value is None]:
        sentences.append(f"Left out, with no confirmed gain of the expert's: {', '.join(unknown)}.")
    ranks = [rank(pair, found["profile"]) for pair, found in results.items() if "profile" in found]
    if ranks:
        sentences.append(
            f"The right line is among the first {FIRST_FINDINGS} findings "
            f"in {sum(map(bool, ranks))} of {len(ranks)}."
        )
    return " ".join(sentences)


def table(results: dict[Pair, Figures]) -> str:
    header = ["Pair", "Update (ms)", "Expert", "Outpace", "Share", "Right line", "Changes or cause"]
    groups = {
        "Open pairs": {pair: found for pair, found in results.items() if pair not in SET_ASIDE},
        "Pairs set aside": {pair: found for pair, found in results.items() if pair in SET_ASIDE},
    }
    paragraphs = []
    for title, group in groups.items():
        if group:
            rows = [row(pair, found) for pair, found in group.items()]
            lines = [outside.table_line(header), "|---" * len(header) + "|", *rows]
            paragraphs += [f"{title}:", "\n".join(lines), summary(group)]
    if all(groups.values()) and (overall := summary(results)):
        paragraphs.append(f"All pairs: {overall}")
    budgets = {found["optimize"]["budget"] for found in results.values() if "optimize" in found}
    if budgets:
        paragraphs.append(f"Outpace ran under `{'` or `'.join(sorted(budgets))}`.")
    return "\n\n".join(filter(None, paragraphs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "checkouts", type=Path, help="the folder of checkouts and their virtual environment"
    )
    parser.add_argument(
        "names", nargs="*", help="pairs, or the groups `open` and `set-aside` (default: all)"
    )
    parser.add_argument(
        "--minutes", type=float, default=5, help="Outpace's --time for each pair (default: 5)"
    )
    parser.add_argument(
        "--only", action="append", choices=PARTS, help="measure only this part; can be repeated"
    )
    parser.add_argument(
        "--results", type=Path, help="where Outpace's results are kept (default: CHECKOUTS/results)"
    )
    parser.add_argument(
        "--timings", type=Path, help="where the experts' are kept (default: CHECKOUTS/timings)"
    )
    args = parser.parse_intermixed_args()
    known = {pair.name: [pair] for pair in PAIRS + SET_ASIDE}
    known |= {"open": PAIRS, "set-aside": SET_ASIDE}
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"no pair is named {', '.join(unknown)}. The names are: {', '.join(known)}")
    pairs = list(dict.fromkeys(pair for name in args.names or known for pair in known[name]))
    checkouts = args.checkouts.resolve()
    setup = Setup(
        checkouts,
        results=args.results or checkouts / "results",
        timings=args.timings or checkouts / "timings",
        minutes=args.minutes,
        parts=tuple(part for part in PARTS if part in (args.only or PARTS)),
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        results = run(pairs, setup)
    except NotReady as problem:
        sys.exit(str(problem))
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on with what has no result yet.")
    print(table(results))
    if retimed := {pair: f for pair, found in results.items() if (f := allocator_figures(found))}:
        print("\nWith the allocator's variable set for all sides.", table(retimed), sep="\n\n")


if __name__ == "__main__":
    main()
