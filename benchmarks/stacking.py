"""Confirms two rewrites of a job, each alone and both together, with fresh pairs.

cd examples/plain && python ../../benchmarks/stacking.py sdpa native_activations -- python train.py
"""

import sys
from pathlib import Path

from inside import session_in

from outpace.engine.tunables import Tunables
from outpace.job.command import Command
from outpace.journal.records import Options
from outpace.stages.doctor import doctor
from outpace.stages.init import job_for


def main(session, first, second, command):
    context = session.begin("benchmark", job_for(session, command, {}), Options())
    workload, _ = doctor(context)
    tunables = Tunables.of(session.project, context.run)
    if missing := {first, second} - {patch.name for patch in tunables.patches}:
        sys.exit(f"This job has no rewrite {', '.join(missing)}.")
    for names in ([first], [second], [first, second]):
        candidate = tunables.variant({f"patch:{name}": True for name in names})
        workload.verify_finalist(candidate, 0.0)
        done = workload.confirm(candidate)
        interval = "{estimate:.2f}x ({low:.2f} to {high:.2f})".format(**dict(done.speedup))
        print(f"{' + '.join(names)}: {done.verdict.result}, {interval}")


if __name__ == "__main__":
    with session_in(Path.cwd()) as opened:
        main(opened, sys.argv[1], sys.argv[2], Command.from_words(sys.argv[4:]))
