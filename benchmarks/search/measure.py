"""Runs searchers over tasks and seeds, and scores the rows that they tried."""

import multiprocessing
import re
import zlib
from dataclasses import replace

import numpy as np

from outpace.experience import retrieval
from outpace.experience.retrieval import Entry
from outpace.operations.replay import replay
from outpace.search.models import no_prior

TRIALS = 24
HEAD = "| After 4 | After 8 | After 16 | Trials to 95% | Failed among 16 |"


def scores(task, tried):
    """Trials to 95% counts 25 when 24 were not enough."""
    speeds = np.array([result.speed or 0.0 for result in task.results])
    shares = np.maximum.accumulate(speeds[tried]) / speeds.max()
    after = [shares[min(trials, len(shares)) - 1] for trials in (4, 8, 16)]
    reached = np.flatnonzero(shares >= 0.95)
    return [
        *after,
        reached[0] + 1 if len(reached) else TRIALS + 1,
        np.mean(speeds[tried[:16]] == 0),
    ]


def outpace(task, seed, experience=(), without=(), prior=None, trials=TRIALS):
    """`prior` makes another prior from the catalogue's."""
    problem = retrieval.problem(task.profile, task.space, [Entry.of(study) for study in experience])
    problem = replace(
        problem, without=frozenset(without), prior=prior(problem.prior) if prior else problem.prior
    )
    # Tasks with the same rows would otherwise share their random choices.
    return replay(task, problem, trials, seed + zlib.crc32(task.name.encode()))


def blank(_):
    return no_prior


def backwards(prior):
    def guess(columns):
        found = prior(columns)
        return found | {"time": replace(found["time"], mean=-found["time"].mean)}

    return guess


def upside_down(study):
    """The fastest run becomes the slowest."""
    records = [
        record.model_copy(update={"result": record.result.model_copy(update={"speed": 1 / speed})})
        if (speed := record.result.speed)
        else record
        for record in study.records
    ]
    return study.model_copy(update={"records": records})


def halves(tasks):
    """The method was developed on every second task, in order of size and then of name."""
    ordered = sorted(
        tasks, key=lambda task: (task.profile.parameters or 0, task.profile.devices or 0, task.name)
    )
    return {"developed on": ordered[1::2], "held out": ordered[::2]}


_work = None


def _call(arguments):
    return _work(*arguments)


def everywhere(tasks, seeds, searcher):
    """The rows tried, by task and seed."""
    global _work
    named = {task.name: task for task in tasks}

    def _work(name, seed):
        return searcher(named[name], seed)

    cases = [(task.name, seed) for task in tasks for seed in range(seeds)]
    with multiprocessing.get_context("fork").Pool() as pool:
        return dict(zip(cases, pool.map(_call, cases, chunksize=1), strict=True))


def print_head(*columns):
    head = "| " + " | ".join(columns) + " " + HEAD
    print("\n" + head + "\n" + re.sub(r"[^|]+", "---", head))


def print_row(labels, tasks, tried):
    named = {task.name: task for task in tasks}
    four, eight, sixteen, reached, failed = np.mean(
        [scores(named[n], r) for (n, _), r in tried.items() if n in named], 0
    )
    print(
        f"| {' | '.join(labels)} | {four:.3f} | {eight:.3f} | {sixteen:.3f} | "
        f"{reached:.1f} | {failed:.0%} |",
        flush=True,
    )
