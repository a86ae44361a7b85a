"""A job that shows no update gets its cause and a next step.

A job that only starts slowly runs on.
"""

import sys

import pytest
from conftest import hashes, run_in_a_trial

from outpace.errors import UnobservableError
from outpace.job.command import Command
from outpace.job.variant import Variant
from outpace.run import launch
from outpace.run.failures import self_contained, triage
from outpace.run.failures.failure import LaunchFailed
from outpace.run.mode import Mode
from outpace.run.places.local import LocalPlace
from outpace.run.workspace import open_workspace


@pytest.mark.parametrize(
    ("command", "source", "never"),
    [
        ("python job.py", "while True: pass", True),
        ("uv run job.py", "import sklearn, helper", True),
        ("python -u -m job", "import jax; state.step", True),
        ("python -c 'import time; time.sleep(999)'", "", True),
        ("python job.py", "import torch; loss.backward(); model.eval()", True),
        ("python job.py", "from torch import optim; optimizer.zero_grad()", True),
        ("python job.py", "\ufeffimport time\r\ntime.sleep(999)\r\n", True),
        ("python job.py", "import torch; model.zero_grad()", False),
        ("python job.py", "import torch; getattr(torch, 'outpace_update', print)(model)", False),
        ("python job.py", "prepare()\nimport package", False),
        ("python job.py", "prepare()\nimport lightning", False),
        ("python job.py", "import os; prepare(); os.system('train')", False),
        ("python job.py", "from os import execvp", False),
        ("python job.py", "import subprocess", False),
        ("python job.py", "exec(open('more.py').read())", False),
        ("python job.py", "print 'old'", False),
        ("python -m an_installed_trainer", "", False),
        ("bash run.sh python job.py", "pass", False),
        ("python job.py python helper.py", "import package", False),
        ("python job.py -- run helper.py", "import package", False),
        ("uv run train", "", False),
        ("python -m torch.distributed.run --nproc-per-node 8 job.py", "import package", False),
        ("python -m cProfile job.py", "import package", False),
        ("python job.py", "from torch.distributed import run; run.main()", False),
    ],
)
def test_only_a_job_whose_whole_source_is_known_is_said_never_to_update(
    project, command, source, never
):
    project.write("job.py", source)
    project.write("helper.py", "import numpy")
    project.write("package/__init__.py", "from . import loop")
    project.write("package/loop.py", "import torch; optimizer.step()")
    assert (
        self_contained.never_updates(project.folder, Variant(Command.from_text(command))) == never
    )


def test_a_busy_job_without_torch_is_ended(project, monkeypatch):
    monkeypatch.setattr(launch, "_SECONDS_TO_START", 1.0)
    error = run_in_a_trial(project, "copy", sys.executable, "-c", "while True: pass").as_error(1)
    assert (error.exit_code, "its source has none" in error.cause) == (3, True)


@pytest.mark.slow
def test_torch_without_the_probe_is_ended(project, monkeypatch):
    monkeypatch.setattr(launch, "_SECONDS_TO_START", 1.0)
    monkeypatch.setattr(launch, "_SECONDS_BETWEEN_LOOKS", 1.0)
    script = f"{sys.executable} -I -c 'import time, torch; time.sleep(999)'"
    error = run_in_a_trial(project, "copy", "bash", "-c", script).as_error(1)
    assert (error.exit_code, "did not load the probe" in error.cause, "-I" in error.next_step) == (
        3,
        True,
        True,
    )


@pytest.mark.slow
def test_a_slow_start_is_explained_and_waited_for(project, monkeypatch):
    monkeypatch.setattr(launch, "_SECONDS_TO_START", 0.5)
    project.add("tiny.py", "import torch\n", "time.sleep(2)\nimport torch\n")
    said = []
    with open_workspace(project.folder) as workspace:
        workspace.say = said.append
        variant = Variant(Command(words=(sys.executable, "tiny.py")))
        with launch.Launch(LocalPlace(workspace), variant, Mode(), launch.Limits(300)) as running:
            running.advance(1)
    assert ["in case it starts slowly" in line for line in said] == [True]


@pytest.mark.parametrize(
    ("command", "code", "said"),
    [
        ("python -c 'input()'", 1, "waits for input"),
        ("docker run image python train.py", 3, "Install Outpace in the container"),
        ("bash -c 'docker run image; true'", 3, "Install Outpace in the container"),
    ],
)
def test_init_fails_with_the_cause_and_changes_nothing(project, command, code, said):
    project.write("bin/docker", "#!/bin/sh\necho the stand-in was passed by").chmod(0o755)
    project.environment["PATH"] = f"{project.folder}/bin:{project.environment['PATH']}"
    before = hashes(project.folder)
    done = project.outpace("init", "--json", "--", command)
    assert (done.code, done.json["observed"], done.json["path"]) == (code, False, None)
    assert said in done.stderr and said in done.json["error"]["next_step"]
    assert hashes(project.folder) == before


@pytest.mark.slow
def test_init_shows_a_crash_and_writes_what_the_parser_told(project):
    project.add("tiny.py")
    done = project.outpace("init", "--", "python", "tiny.py", "--mode", "crash")
    assert done.code == 1
    assert 'raise RuntimeError("this mode is broken")' in done.stderr
    assert "only what could be learnt without training" in done.stdout
    assert "--batch-size" in (project.folder / "outpace.yaml").read_text()

    project.write("outpace.yaml", "# mine")
    done = project.outpace(
        "init", "--force", "--", "python", "-c", "raise KeyError", "--batch-size", "4"
    )
    assert (done.code, (project.folder / "outpace.yaml").read_text()) == (1, "# mine")


@pytest.mark.parametrize(
    "error", ["NameError: name 'dlrm' is not defined", "AttributeError: no attribute 'compile'"]
)
def test_a_programming_error_is_not_read_as_a_refused_setting(error):
    output = (
        "Traceback (most recent call last):\n"
        f'  File "a.py", line 1, in run\n    dlrm.compile()\n{error}'
    )
    assert triage.read(output).cause == "unknown"
    assert LaunchFailed("crashed", "exited with status 1", output).summary.endswith(error)


@pytest.mark.slow
def test_a_slow_import_of_torch_is_waited_for(project, monkeypatch):
    monkeypatch.setattr(launch, "_SECONDS_TO_START", 0.0)
    monkeypatch.setattr(launch, "_SECONDS_BETWEEN_LOOKS", 0.1)
    slow = (
        "sys.addaudithook(lambda event, args: "
        "event == 'import' and args[0] == 'torch.hub' and time.sleep(2))"
    )
    ended = run_in_a_trial(
        project, "copy", sys.executable, "-c", f"import subprocess, sys, time; {slow}; import torch"
    )
    assert ended.cause == "ended"


def test_a_job_that_updated_in_an_earlier_launch_only_lacks_time():
    notes = {"python": "", "torch": "", "updated_before": ""}
    error = LaunchFailed("out_of_time", "ran out of time", notes=notes).as_error(8)
    assert "never stepped" not in str(error)
    assert isinstance(error, UnobservableError)
