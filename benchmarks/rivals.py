"""What `torch.compile` alone and Optuna give on the job that was just optimised in this folder.

python PATH/TO/rivals.py SECONDS

Both get what Outpace had to pay for: its settings, its baseline and tolerances, its paired trials and its warm compile
cache. Optuna searches for all of SECONDS, and its winners are then judged like Outpace's, outside that time.
"""

import json
import sys
from pathlib import Path

import optuna
from inside import session_in

from outpace import clock
from outpace.run.failure import LaunchFailed
from outpace.stages.doctor import doctor
from outpace.stages.menu import Menu
from outpace.stages.optimize import latest

FINALISTS, REPEATS_TO_GIVE_UP, SECONDS = 4, 200, float(sys.argv[1])
JUDGING_SECONDS = max(300, SECONDS)


def judged(context, workload, candidate):
    """Its interval from fresh pairs, or why it has none."""
    context.deadline = clock.now() + JUDGING_SECONDS
    try:
        verdict = workload.verify_finalist(candidate, JUDGING_SECONDS / 2)
        done = workload.confirm(candidate) if verdict.result == "same" else None
    except LaunchFailed as failure:
        return {"why": failure.summary}
    verdict = done.verdict if done else verdict
    return dict(done.speedup) if verdict.result == "same" and done.speedup else {"why": verdict.result}


def compiled(context, workload, menu):
    for dimension in menu.dimensions:
        if dimension.key == "compile":
            return judged(context, workload, menu.variant(menu.choice({dimension.name: dimension.values[1]})))
    return {"why": "no place for it"}


def searched(context, workload, menu):
    dimensions = [dimension for dimension in menu.dimensions if dimension.name in menu.job.settings]
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(n_startup_trials=4, seed=0))
    context.deadline, speeds = clock.now() + SECONDS, {(): 1.0}
    while context.seconds_left > 0 and len(study.trials) < len(speeds) + REPEATS_TO_GIVE_UP:
        trial = study.ask()
        indexes = [trial.suggest_categorical(d.name, range(len(d.values))) for d in dimensions]
        point = tuple((d.name, d.values[index]) for d, index in zip(dimensions, indexes, strict=True) if index)
        if point not in speeds:
            try:
                candidate = menu.variant(menu.choice(dict(point)))
                speeds[point] = workload.screen(candidate, max(speeds.values()), context.deadline).speedup
            except LaunchFailed:
                speeds[point] = 0.0
        study.tell(trial, speeds[point])
    found = {"why": "no gain"}
    for point in sorted((p for p in speeds if speeds[p] > 1), key=speeds.get, reverse=True)[:FINALISTS]:
        if "estimate" in (found := judged(context, workload, menu.variant(menu.choice(dict(point))))):
            break
    return found | {"trials": len(speeds) - 1}


with session_in(Path.cwd()) as session:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    context = latest(session, {})
    (workload, diagnosis), menu = doctor(context), Menu.of(session.project, context.run)
    results = {"optuna": searched(context, workload, menu)}
    results |= {"compile": compiled(context, workload, menu), "mfu": diagnosis.mfu}
print(json.dumps(results))
