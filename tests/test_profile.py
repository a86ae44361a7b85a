"""Faults planted in a real job are found, ranked first, and traced to their lines."""

import json
from pathlib import Path

import pytest
from conftest import JOBS, TIMED

pytestmark = pytest.mark.slow
DDP = (
    "torch.distributed.init_process_group('gloo'); "
    "model = torch.nn.parallel.DistributedDataParallel(model)"
)


def line_at(finding):
    return (
        (JOBS / "layers.py")
        .read_text()
        .splitlines()[int(finding["place"].split(":")[1].split()[0]) - 1]
    )


def profile(project, fault, *flags, setup="", addition=""):
    project.add("layers.py", "# SETUP", setup)
    words = ["profile", "--json", *flags, "--", "python", "layers.py", fault]
    return project.outpace_with(addition, *words).json


@pytest.mark.parametrize(
    ("fault", "kind", "said", "line"),
    [
        ("loader", "loader_stall", "waits for its data loader", "time.sleep"),
        ("gil", "gil", "monitor holds the GIL", "number * number"),
        ("repeat", "repeated", "computed 4 times in model", "rsqrt"),
        ("sync", "sync", "on every micro-batch", "loss.item()"),
        ("precision", "precision", "model.1.mixer computes in bfloat16", "bfloat16()"),
    ],
)
def test_a_planted_fault_is_ranked_first(project, fault, kind, said, line):
    # A stall of the machine shrinks every share.
    any_share = "import outpace.diagnose.waste as w; w.WORTH_SAYING = 0" * (fault == "repeat")
    findings = profile(project, fault, addition=any_share)["findings"]
    first = next(finding for finding in findings if finding["kind"] not in TIMED - {kind})
    assert (first["kind"], said in first["title"], line in line_at(first)) == (kind, True, True), (
        findings
    )
    assert first["advice"]


def test_a_sound_job_has_no_fault_and_its_time_and_memory_are_placed(project):
    project.write(
        "site-packages/library.py", "import torch\nnever_called = torch.compile(lambda x: x)\n"
    )
    project.add("layers.py", "# SETUP", "sys.path.append('site-packages'); import library")
    every_row = "import outpace.diagnose.profile as p; p._LEAST_ROW_SHARE, p._MOST_ROWS = 0, 999"
    found = project.outpace_with(every_row, "profile", "--json", "--", "python", "layers.py").json
    assert not {finding["kind"] for finding in found["findings"]} - TIMED
    assert {"model.0.mixer", "model.2.norm"} <= {row["name"] for row in found["modules"]}
    assert "super().forward" in line_at(
        next(row for row in found["operators"] if row["name"] == "mm")
    )
    assert found["resident_bytes"]["weights"] == 3 * 4 * (128 * 128 + 128)
    assert (
        found["peak_bytes"]["forward"]
        > 3 * 5 * (4 * 4 * 64 * 128)
        > found["peak_bytes"]["optimizer"]
    )
    events = json.loads(Path(found["trace"]).read_text())["traceEvents"]
    assert any(event["ph"] == "X" and event["name"].startswith("@ layers.py:") for event in events)


def test_the_first_module_that_departs_is_named_whatever_masks_dropout_draws(project):
    other_masks = (
        "torch.rand(len(FAULT))\n"
        "model.register_forward_pre_hook(lambda _, args: nn.functional.dropout(args[0], 0.1))"
    )
    found = profile(project, "precision", "--against", "python layers.py", setup=other_masks)
    assert "the output of model.1.mixer" in found["findings"][0]["title"]


def test_a_fault_of_the_backward_pass_alone_is_located(project):
    project.add("layers.py", "h = self.norm(x)", "h = self.norm(x.detach() if FAULT else x)")
    (note,) = project.compare("python layers.py", "python layers.py detached").json["notes"]
    assert "the gradient that reaches model.1," in note


def test_under_torchrun_a_sync_on_every_micro_batch_is_found_and_rewritten(project, loopback_only):
    project.add("layers.py", "# SETUP", DDP)
    words = ["--json", "--", "torchrun", "--nproc-per-node", "2", "layers.py"]
    any_saving = "import outpace.patches.rewrites as r; r.LEAST_SAVING = 0"
    found = project.outpace_with(any_saving, "doctor", *words, prefix=loopback_only).json
    assert (found["machine"]["ranks"], found["repeats"]) == (2, "bitwise")
    assert found["phase_shares"]["communication"] > 0
    assert any(
        "DDP syncs the gradients on every micro-batch" in f["title"]
        for f in found["profile"]["findings"]
    )
    done = project.outpace("submit", "--set", "no_sync=true", "--json", prefix=loopback_only)
    assert done.json["result"] == "same", done.json


def test_graph_breaks_unused_fast_paths_and_warnings_are_reported(project):
    setup = (
        "model = torch.compile(model, backend='eager'); "
        "import warnings; warnings.warn('no apex: falling back')"
    )
    findings = {
        finding["kind"]: finding for finding in profile(project, "break", setup=setup)["findings"]
    }
    assert "h.sum() > 1e9" in line_at(findings["graph_break"])
    assert "no apex" in findings["slow_path"]["title"]
    findings = profile(project, "", setup="torch.compile(model, backend='eager')")["findings"]
    assert any("nothing compiled ever runs" in finding["title"] for finding in findings)


def test_one_module_is_timed_on_its_real_shapes(project):
    (found,) = profile(project, "", "--module", "1.mixer")["microbenchmarks"]
    assert (found["inputs"], found["calls"]) == (["float32[4, 64, 128]"], 2)
    assert min(found["forward_seconds"], found["backward_seconds"]) > 0
    assert "model.1.mixer" in profile(project, "", "--module", "1.mixr")["error"]["next_step"]
