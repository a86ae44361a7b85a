import dataclasses
import json
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
import outside
from outside_jobs import JOBS, Job

BUDGET = ["--time", "5m"]


@pytest.fixture
def job(project):
    project.write("train.py", "import sys\nsys.exit(f'no data in {sys.prefix}')\n")
    project.write("data.txt", "real\n")
    project.commit()
    project.run(sys.executable, "-m", "venv", "--without-pip", "../env")
    commit = project.git("rev-parse", "HEAD").strip()
    return Job("broken", "test", f"owner/{project.folder.name}", commit, "python train.py")


def test_a_job_that_fails_is_kept_with_its_cause_and_not_run_again(project, job, tmp_path):
    results = outside.run([job], tmp_path, BUDGET, tmp_path / "results")
    assert (
        f"no data in {tmp_path / 'env'}" in (tmp_path / "results/broken/progress.txt").read_text()
    )
    assert "| broken | test | none |  |" in outside.table(results)
    assert results[job]["error"]["cause"] in outside.table(results)
    assert not (project.folder / ".outpace").exists()
    project.write("train.py", "a change that would be refused")
    assert outside.run([job], tmp_path, BUDGET, tmp_path / "results") == results


def test_only_an_unmodified_checkout_of_the_listed_commit_is_measured(project, job, tmp_path):
    project.write("output.txt", "untracked")
    outside.require_ready(job, tmp_path)
    with pytest.raises(outside.NotReady, match="Check out 0000"):
        outside.require_ready(dataclasses.replace(job, commit="0" * 40), tmp_path)
    project.write("data.txt", "a stand-in\n")
    with pytest.raises(outside.NotReady, match=r"modified files: data\.txt"):
        outside.require_ready(job, tmp_path)
    job = dataclasses.replace(job, data_files=("data.txt",))
    outside.require_ready(job, tmp_path)
    project.write("outpace.yaml", "")
    with pytest.raises(outside.NotReady, match="left from an earlier run"):
        outside.require_ready(job, tmp_path)


def test_the_mean_counts_no_gain_and_no_verdict_as_1():
    gain = json.loads((Path(__file__).parent / "samples/report-1.json").read_text())
    gain |= {
        "speedup": {"estimate": 8.0, "low": 7.5, "high": 8.5},
        "seconds": 90,
        "budget": "--time 5m",
    }
    none = gain | {"speed": None, "speedup": None, "changes": [], "complete": False}
    none["trials"] = [{"status": "no_gain"}, {"status": "no_gain"}, {"status": "failed"}]
    refused = none | {"result": "unproven", "error": {"cause": "No update | was seen."}}
    lines = outside.table(dict(zip(JOBS, [gain, none, refused], strict=False))).splitlines()
    assert "| same (bitwise) | 8.00x (7.50 to 8.50) | 1.5 |" in lines[2]
    assert lines[3].endswith(
        "| same | no gain | 1.5 |  | Trials: 2 no faster, 1 failed. The time ran out. |"
    )
    assert lines[4].endswith("| none |  | 1.5 |  | No update \\| was seen. |")
    assert "Of 3 jobs, 2 got a verdict and 1 a gain" in lines[-1]
    assert "geometric mean is 2.00x" in lines[-1]


def test_an_unsure_gain_counts_for_a_rival_but_not_for_outpace():
    sure, unsure = ({"estimate": 4.0, "low": low, "high": 5.0} for low in (3.0, 0.9))
    slower = {"estimate": 0.5, "low": 0.4, "high": 0.6}
    ours = {"result": "same", "speed": "faster", "speedup": sure}
    results = [
        ours | {"rivals": {"compile": sure, "optuna": unsure}, "allocator": {"outpace": unsure}},
        ours | {"rivals": {"compile": {"why": "crashed"}, "optuna": slower}},
    ]
    lines = outside.sides_table(dict(zip(JOBS, results, strict=False))).splitlines()
    assert "| crashed |" in lines[-2]
    assert lines[-1] == "| geometric mean | 4.00x | 2.00x | 2.00x | 1.00x | 1.00x | 1.00x |"
