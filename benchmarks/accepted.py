"""Do the settings that `init` offers pass the parser of a stack that cannot train on this machine?

cd CHECKOUT && outpace init -- COMMAND && python PATH/TO/benchmarks/accepted.py

With all settings changed, the job must stop just where it stops unchanged: at its first need of
a GPU.
"""

import sys
from pathlib import Path

from outpace.job import variant, yaml_file
from outpace.run.failures.failure import LaunchFailed
from outpace.run.launch import Limits
from outpace.run.places.local import LocalPlace
from outpace.run.workspace import open_workspace
from outpace.workloads.training import audits


def ending(place, job, choice):
    try:
        audits.describe(place, variant.build(Path.cwd(), job, job.completed(choice)), Limits(600))
    except LaunchFailed as failure:
        return failure.summary
    return "it trains"


job = yaml_file.read(Path(yaml_file.NAME))
with open_workspace(Path.cwd()) as workspace:
    workspace.choose_isolation("auto", lambda _: False)
    choices = [
        {name: s.values[index] for name, s in job.settings.items() if s.values} for index in (0, -1)
    ]
    endings = [ending(LocalPlace(workspace), job, choice) for choice in ({}, *choices)]
for choice, end in zip(("unchanged", *choices), endings, strict=True):
    print(f"{choice}: {end}")
sys.exit(len(set(endings)) > 1)
