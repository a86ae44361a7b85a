"""The job of `make demo`, and the real compiler."""

import shutil
from pathlib import Path

import pytest
from judging import judging

pytestmark = pytest.mark.slow


def test_the_demos_job_has_its_settings_and_its_rewrite(project):
    shutil.copytree(Path(__file__).parents[1] / "examples/gpt", project.folder, dirs_exist_ok=True)
    flags = ["--width", "32", "--layers", "1", "--steps", "12"]
    done = project.outpace("init", "--json", "--", "python", "train.py", *flags)
    assert {"batch_size", "compile", "fused"} <= done.json["job"]["settings"].keys()
    done = project.outpace_with(
        "import outpace.patches.rewrites as r; r.LEAST_SAVING = 0", "doctor"
    )
    assert (done.code, "native_norms" in done.stderr) == (0, True), done.stderr


def test_a_model_that_inductor_compiles_is_the_same(project):
    source = project.add("tiny.py").read_text()
    compiled = source.replace("# SETUP", "model = torch.compile(model)")
    with judging(project, "tiny.py") as judge:
        verdict, _ = judge(files={"tiny.py": compiled.encode()})
    assert verdict.result == "same", verdict.reason
