"""Programs that would act outside a trial's sandbox, and the stand-ins that refuse to run them."""

import shlex
import shutil
from pathlib import Path

REFUSAL = "refused-in-an-outpace-trial"
VARIABLES = {"SLURM_WAIT": REFUSAL, "SBATCH_TIMELIMIT": REFUSAL, "SALLOC_TIMELIMIT": REFUSAL}
"""Invalid values that make srun, sbatch and salloc fail at once, by whatever path they are run."""

CONTAINERS = ("docker", "docker-compose", "podman", "nerdctl")
CONTAINER = "a container would run outside the trial's workspace, where the probe cannot see it"
RUN_INSIDE = "Install Outpace in the container, and run it there with the command that trains."

_PROGRAMS = ("ssh", "pdsh", "scancel", "scontrol")


def write_stand_ins(folder: Path) -> None:
    folder.mkdir()
    for name in _PROGRAMS:
        if real := shutil.which(name):
            allow_show = ""
            if name == "scontrol":
                allow_show = f'case " $* " in *" show "*) exec {shlex.quote(real)} "$@" ;; esac\n'
            (folder / name).write_text(
                f'#!/bin/sh\n{allow_show}echo "{name}: {REFUSAL}" >&2\nexit 1\n'
            )
            (folder / name).chmod(0o700)
    for name in filter(shutil.which, CONTAINERS):
        (folder / name).write_text(f'#!/bin/sh\necho "{name}: error: {CONTAINER}" >&2\nexit 1\n')
        (folder / name).chmod(0o700)
