"""Programs that would act outside a trial's sandbox, and what a trial gets in their place."""

import shlex
import shutil
from pathlib import Path

REFUSAL = "refused-in-an-outpace-trial"
VARIABLES = {"SLURM_WAIT": REFUSAL, "SBATCH_TIMELIMIT": REFUSAL, "SALLOC_TIMELIMIT": REFUSAL}
"""With these, srun, sbatch and salloc stop at their options, by whatever path they are called."""

CONTAINERS = ("docker", "docker-compose", "podman", "nerdctl")
CONTAINER = "a container would run outside the trial's workspace, where the probe cannot see it"
RUN_INSIDE = "Install Outpace in the container, and run it there with the command that trains."

_PROGRAMS = ("ssh", "pdsh", "scancel", "scontrol")


def write_stand_ins(folder: Path) -> None:
    folder.mkdir()
    for name in _PROGRAMS:
        if real := shutil.which(name):
            looking = f'case " $* " in *" show "*) exec {shlex.quote(real)} "$@" ;; esac\n' * (name == "scontrol")
            (folder / name).write_text(f'#!/bin/sh\n{looking}echo "{name}: {REFUSAL}" >&2\nexit 1\n')
            (folder / name).chmod(0o700)
    for name in filter(shutil.which, CONTAINERS):
        (folder / name).write_text(f'#!/bin/sh\necho "{name}: error: {CONTAINER}" >&2\nexit 1\n')
        (folder / name).chmod(0o700)
