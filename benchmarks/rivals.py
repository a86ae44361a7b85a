"""What `torch.compile` alone and Optuna give on the job that was just optimised in this folder.

python PATH/TO/rivals.py SECONDS

Both get what Outpace had to pay for: its settings, its baseline and tolerances, its paired trials
and its warm compile cache. Optuna searches for all of SECONDS, and its winners are then judged like
Outpace's, outside that time.
"""

import json
import sys
from pathlib import Path

from inside import session_in

from outpace import clock
from outpace.engine.tunables import Tunables
from outpace.run.failures.failure import LaunchFailed
from outpace.stages.doctor import doctor
from outpace.stages.optimize import latest

FINALISTS, REPEATS_TO_GIVE_UP, JUDGING_SECONDS = 4, 200, 600


def judged(context, workload, candidate):
    """Its interval from fresh pairs, or why it has none."""
    context.deadline = clock.now() + JUDGING_SECONDS
    try:
        verdict = workload.verify_finalist(candidate, JUDGING_SECONDS / 2)
        done = workload.confirm(candidate) if verdict.result == "same" else None
    except LaunchFailed as failure:
        return {"why": failure.summary}
    verdict = done.verdict if done else verdict
    return (
        dict(done.speedup) if verdict.result == "same" and done.speedup else {"why": verdict.result}
    )


def compiling(tunables):
    """Return the choice that compiles the model and changes nothing else, or None."""
    found = next((each for each in tunables.dimensions if each.key == "compile"), None)
    return found and tunables.choice({found.name: found.values[1]})


def searched(context, workload, tunables, seconds):
    """Return the choices that beat the baseline in Optuna's trials, best first, and the trials."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    dimensions = [
        dimension for dimension in tunables.dimensions if dimension.name in tunables.job.settings
    ]
    study = optuna.create_study(
        direction="maximize", sampler=optuna.samplers.TPESampler(n_startup_trials=4, seed=0)
    )
    context.deadline, speeds = clock.now() + seconds, {(): 1.0}
    while context.seconds_left > 0 and len(study.trials) < len(speeds) + REPEATS_TO_GIVE_UP:
        trial = study.ask()
        indexes = [trial.suggest_categorical(d.name, range(len(d.values))) for d in dimensions]
        point = tuple(
            (d.name, d.values[index]) for d, index in zip(dimensions, indexes, strict=True) if index
        )
        if point not in speeds:
            try:
                candidate = tunables.variant(tunables.choice(dict(point)))
                speeds[point] = workload.screen(
                    candidate, max(speeds.values()), context.deadline
                ).speedup
            except LaunchFailed:
                speeds[point] = 0.0
        study.tell(trial, speeds[point])
    best = sorted((point for point in speeds if speeds[point] > 1), key=speeds.get, reverse=True)
    return [tunables.choice(dict(point)) for point in best], len(speeds) - 1


def main():
    with session_in(Path.cwd()) as session:
        context = latest(session, {})
        (workload, diagnosis), tunables = doctor(context), Tunables.of(session.project, context.run)
        choices, trials = searched(context, workload, tunables, float(sys.argv[1]))
        found = {"why": "no gain"}
        for choice in choices[:FINALISTS]:
            if "estimate" in (found := judged(context, workload, tunables.variant(choice))):
                break
        compiled = {"why": "no place for it"}
        if choice := compiling(tunables):
            compiled = judged(context, workload, tunables.variant(choice))
    results = {"optuna": found | {"trials": trials}, "compile": compiled, "mfu": diagnosis.mfu}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
