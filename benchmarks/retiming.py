"""Times the winner of the training job that was just optimised here, with the allocator set.

python PATH/TO/retiming.py [--rivals]

`--rivals` also times `torch.compile` alone and Optuna's winner, with and without the allocator's
variable. Optuna searches for as long as Outpace spent on its profile and its trials. The rivals are
timed but not judged, so they cannot lose a gain to a check.
"""

import json
import sys
from pathlib import Path

import rivals
from inside import session_in

from outpace import clock
from outpace.engine.tunables import Tunables
from outpace.journal import tables
from outpace.run.failures.failure import LaunchFailed
from outpace.run.launch import Limits
from outpace.stages.doctor import doctor
from outpace.stages.optimize import latest
from outpace.verify import timing
from outpace.workloads.training.collector import Collector
from outpace.workloads.training.pairs import Pairing

ALLOCATOR = "keep_freed_memory"
OUR_PAIRS, RIVALS_PAIRS = 4, 2
LONG_PAIR_SECONDS = 30
"""A job whose pair takes longer than this gets one pair fewer."""
LIMIT_SECONDS = 900


def timed(context, tunables, choice, allocator, count=RIVALS_PAIRS):
    """Return the choice's interval from fresh pairs, or why it has none."""
    if allocator and ALLOCATOR not in tunables.job.settings:
        return {"why": "no such setting here"}
    shared = {ALLOCATOR: tunables.job.settings[ALLOCATOR].values[0]} if allocator else {}
    if choice | shared == shared:
        return {"why": "no gain"}
    sides = tunables.variant(shared), tunables.variant(choice | shared)
    count -= context.run.require(tables.DIAGNOSIS).pair_seconds > LONG_PAIR_SECONDS
    context.deadline = clock.now() + LIMIT_SECONDS
    try:
        collector = Collector(context, tunables.job, tunables.variant({}), None)
        only_compiles = choice == rivals.compiling(tunables)  # so its loader's queue is the same
        plan = collector.plan if only_compiles else collector.plan_for(tunables.variant(choice))
        limits = Limits(LIMIT_SECONDS, context.deadline)
        pairing = Pairing(context.places.current, limits, plan, start_together=True)
        pairs = [pairing.interleaved(*sides, number % 2 == 1) for number in range(count)]
    except LaunchFailed as failure:
        return {"why": failure.summary}
    speedups = list(map(timing.pair_speedup, pairs))
    if count == 1:
        return {"estimate": speedups[0]}
    return dict(timing.interval(speedups, planned=count))


def main():
    with session_in(Path.cwd()) as session:
        context = latest(session, {})
        tunables = Tunables.of(session.project, context.run)
        ours = context.run.require(tables.OUTCOME).choice
        found = {"allocator": {"outpace": timed(context, tunables, ours, True, OUR_PAIRS)}}
        if "--rivals" in sys.argv:
            costs = context.run.all(tables.COSTS)
            seconds = sum(cost.seconds for cost in costs if cost.purpose in ("profile", "trial"))
            best, trials = rivals.searched(context, doctor(context)[0], tunables, seconds)
            choices = {"compile": rivals.compiling(tunables), "optuna": next(iter(best), None)}
            found |= {"rivals": {}, "optuna_trials": trials}
            for name, choice in choices.items():
                if name == "compile" and choice is None:  # the table says "not measured"
                    continue
                plain = found["rivals"][name] = timed(context, tunables, choice or {}, False)
                is_timed = "estimate" in plain
                found["allocator"][name] = (
                    timed(context, tunables, choice, allocator=True) if is_timed else plain
                )
    print(json.dumps(found))


if __name__ == "__main__":
    main()
