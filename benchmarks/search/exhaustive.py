"""Times every configuration of a real job.

It then sees how soon a search with no experience comes within 5% of the best.

cd FOLDER_WITH_AN_OUTPACE_YAML && python PATH/TO/exhaustive.py
"""

import math
import os
import tempfile
import time
from pathlib import Path

import numpy as np

from outpace.engine.engine import Engine
from outpace.engine.tunables import Tunables
from outpace.job import variant
from outpace.journal import tables
from outpace.journal.records import Options
from outpace.report.progress import Display
from outpace.run.failures.failure import LaunchFailed
from outpace.search.space import Space
from outpace.stages.doctor import doctor
from outpace.stages.init import job_for
from outpace.stages.search import search
from outpace.workloads.session import Budget, open_session

REPEATS = 3


def main(session):
    job = job_for(session, None, {})
    context = session.begin("optimize", job, Options(rewrites=False))
    workload, diagnosis = doctor(context)
    outcome = search(Engine(context, workload, diagnosis))
    trials, space = (
        context.run.all(tables.TRIALS),
        Space(Tunables.of(session.project, context.run).dimensions),
    )

    def speedup(settings):
        try:
            return workload.screen(
                variant.build(session.project, job, dict(settings)), 0.01, math.inf
            ).speedup
        except LaunchFailed:
            return 0.0

    started = time.monotonic()
    choices = [frozenset(job.completed(space.point(row)).items()) for row in space.all_rows[1:]]
    truth = {choice: speedup(choice) for choice in choices}
    whole = time.monotonic() - started
    # The best of many single readings is a lucky one, so the top ones are read afresh.
    top = sorted(truth, key=truth.get)[-3:]
    for choice in {*top, *(frozenset(trial.settings.items()) for trial in trials[:2])}:
        truth[choice] = np.mean([speedup(choice) for _ in range(REPEATS)])
    best, spent = max(truth[choice] for choice in top), 0.0
    print(f"All {len(choices)} configurations took {whole:.0f} s. The best gives {best:.2f}x.")
    for trial in trials:
        spent += trial.seconds
        print(
            f"{spent / whole:4.0%} of that time: "
            f"{truth[frozenset(trial.settings.items())] / best:.0%}, {trial.label}"
        )
    print(f"The search confirmed {outcome.speedup}.")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as os.environ["OUTPACE_HOME"],
        Display(7200).shown() as display,
        open_session(
            Path.cwd().resolve(), display, Budget(7200), "auto", lambda _: False
        ) as opened,
    ):
        main(opened)
