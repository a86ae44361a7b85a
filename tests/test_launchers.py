"""Each usual way of launching runs as a trial and takes a changed setting.

It leaves its environment as it was.
"""

import os
import re
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from conftest import BIN, hashes, new_project, run_in_a_trial

from outpace.job import variant, yaml_file

TOOLS = [BIN.parent / "launchers/conda/bin", BIN.parent / "launchers/pypi/bin"]
"""`make launchers` installs them there."""
PYPROJECT = """
[project]
name = "job"
version = "1"
requires-python = ">=3.9"
dependencies = ["a-package-that-is-not-installed"]
"""
PIXI = """
[workspace]
name = "job"
channels = []
platforms = ["linux-64", "linux-aarch64"]
[activation.env]
PYTHONPATH = "lib"
[tasks]
train = "python tiny.py --batch-size 4"
"""
# Where a test only asks what arrived, the job tells that and ends before it imports torch.
TELLS = """
import os, sys, installed
if "TELL" in os.environ and "_outpace_probe.boot" in sys.modules:
    sys.exit(print("got", args.batch_size, "in", installed.ENVIRONMENT))
import torch
"""
COMMANDS = {
    "uv": "uv run tiny.py --batch-size 4",
    "poetry": "poetry run python tiny.py --batch-size 4",
    "conda": "conda run -p {environment} python tiny.py",
    "micromamba": "micromamba run -p {environment} python tiny.py --batch-size 4",
    "pixi": "pixi run train",
    "module": ".venv/bin/python -m tiny --batch-size 4",
    "console script": "{environment}/bin/train --batch-size 4",
    "make": "make train",
    "script": "bash run.sh",
    "prefix": "BATCH_SIZE=4 .venv/bin/python tiny.py",
}


def make_environment(project, prefix):
    """Make an environment that borrows the tests' torch and has the project as editable."""
    assert project.run(sys.executable, "-m", "venv", "--without-pip", str(prefix)).code == 0
    packages = next(prefix.glob("lib/python*/site-packages"))
    (packages / "borrowed.pth").write_text(f"{project.folder}\n{sysconfig.get_path('purelib')}\n")
    (packages / "installed.py").write_text(f"ENVIRONMENT = {prefix.name!r}")
    (prefix / "bin/train").write_text(f"#!{prefix}/bin/python\nimport tiny\n")
    (prefix / "bin/train").chmod(0o755)
    return prefix


def set_up(project, launcher):
    """Write the project as a user of this launcher has it, and return its environment."""
    outside = project.folder.parent / "environment"
    default = "int(os.environ.get('BATCH_SIZE', 4))" if launcher == "prefix" else "4"
    edits = [
        "import torch\n",
        "",
        "if args.config:",
        f"{TELLS}if args.config:",
        "default=4",
        f"default={default}",
    ]
    project.add("tiny.py", *edits)
    project.write("pyproject.toml", PYPROJECT)
    if launcher == "poetry":
        assert project.run("poetry", "env", "use", os.path.realpath(sys.executable)).code == 0
        prefix = Path(project.run("poetry", "env", "info", "--path").stdout.strip())
        shutil.rmtree(prefix)
        return make_environment(project, prefix)
    if launcher == "pixi":
        project.write("pixi.toml", PIXI)
        assert project.run("pixi", "install").code == 0
        return make_environment(project, project.folder / ".pixi/envs/default")
    if launcher in ("conda", "micromamba", "console script"):
        (make_environment(project, outside) / "conda-meta").mkdir()
        (outside / "conda-meta/history").touch()
        return outside
    project.write(
        "Makefile", "export PYTHONPATH := lib\ntrain:\n\t.venv/bin/python tiny.py --batch-size 4\n"
    )
    project.write("run.sh", "set -e\nsource .venv/bin/activate\nbash scripts/inner.sh\n")
    project.write("scripts/inner.sh", "PYTHONPATH=lib python tiny.py --batch-size 4\n")
    return make_environment(project, project.folder / ".venv")


@pytest.fixture
def user(tmp_path, monkeypatch):
    """A project, whose user has the launchers and a home of their own."""
    (tmp_path / "user/.cache/uv").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("PATH", os.pathsep.join([os.environ["PATH"], *map(str, TOOLS)]))
    monkeypatch.setenv("UV_OFFLINE", "1")
    for name in list(
        filter(re.compile("VIRTUAL_ENV|CONDA_|MAMBA_|XDG_|PYTHONDONTWRITE").match, os.environ)
    ):
        monkeypatch.delenv(name)
    return new_project(tmp_path)


def require(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")


def users_files(project):
    """Download and compile caches are shared with trials."""
    cache = re.compile(
        r"/user/(\.triton|\.deep_gemm|\.cache/(uv|torch|huggingface|vllm|sglang|flashinfer|llama\.cpp))"
    )
    return {
        path: digest
        for path, digest in hashes(project.folder.parent).items()
        if not cache.search(str(path))
    }


@pytest.mark.slow
@pytest.mark.parametrize("launcher", COMMANDS)
def test_a_changed_setting_reaches_the_job_and_its_environment_stays(
    user, launcher, working_isolations, monkeypatch
):
    if launcher in ("uv", "poetry", "conda", "micromamba", "pixi", "make"):
        require(launcher)
    environment = set_up(user, launcher)
    command = COMMANDS[launcher].format(environment=environment)
    before = users_files(user)

    training = working_isolations[list(COMMANDS).index(launcher) % len(working_isolations)]
    done = user.outpace("init", "--isolation", training, "--", *shlex.split(command))
    assert done.code == 0, done.stderr
    job = yaml_file.read(user.folder / "outpace.yaml")
    (user.folder / "outpace.yaml").unlink()
    name = next(name for name in job.settings if name.lower() == "batch_size")
    changed = variant.build(user.folder, job, job.completed({name: 8}))

    monkeypatch.setenv("TELL", "1")
    for isolation in working_isolations:
        ended = run_in_a_trial(user, isolation, changed)
        assert f"got 8 in {environment.name}" in ended.output, (isolation, ended.output)
    assert users_files(user) == before


def test_a_script_that_installs_leaves_the_environment_as_it_was(user, any_isolation):
    require("uv")
    environment = set_up(user, "uv")
    user.write("extra/pyproject.toml", '[project]\nname = "extra"\nversion = "1"\n')
    user.write("extra/extra.py", "print('extra is installed')")
    script = f"""
set -e
uv sync
env -i {shutil.which("uv")} venv --clear
uv pip install ./extra
.venv/bin/python -m pip install --quiet --no-index --no-build-isolation ./extra
rm {shlex.quote(str(environment))}/bin/train
uv run python -c "import extra, installed"
"""
    before = users_files(user)
    ended = run_in_a_trial(user, any_isolation, "bash", "-c", script)
    assert (ended.cause, ended.output.splitlines()[-1]) == ("ended", "extra is installed"), (
        ended.output
    )
    assert users_files(user) == before


@pytest.mark.parametrize("launcher", ["uv", "poetry", "pixi"])
def test_a_missing_environment_is_named_and_not_made(user, launcher, working_isolations):
    require(launcher)
    user.write("pyproject.toml", PYPROJECT)
    user.write("pixi.toml", PIXI)
    before = users_files(user)
    for isolation in working_isolations:
        ended = run_in_a_trial(user, isolation, launcher, "run", "python", "-c", "import installed")
        assert "does not create or update it" in ended.as_error(1).next_step, (
            isolation,
            ended.output,
        )
    assert users_files(user) == before
