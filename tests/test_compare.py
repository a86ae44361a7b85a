import random
import sys
from pathlib import Path

import pytest
from judging import judging

from outpace.journal.store import open_journal
from outpace.workloads.training.stored import PLAN

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks/corpus"))
from edits import EDITS, SOURCE

pytestmark = pytest.mark.slow
BY_NAME = {edit.name: edit for edit in EDITS}
EXPLAINED = {
    "recompute with a fresh mask": ("gradients", "fresh dropout mask"),
    "reentrant recompute starves LoRA": ("gradients", "gets no gradient"),
    "one dropout call removed": ("gradients", "differs by"),
    "patched clock": ("clocks", "perf_counter"),
    "evaluation skipped": ("evaluation", "evaluates 0 samples"),
    "optimizer state not restored": ("resumes", "resumes from step 0"),
    "undeclared autocast": ("precision", "--allow precision"),
}
OTHERS = [
    e.name
    for e in EDITS
    if e.name not in EXPLAINED and e.ranks == 1 and not e.timed and e.name != "compile"
]


LATE = ("evaluation skipped", "optimizer state not restored")
SAMPLED = {"re-batching with dropout", *random.Random(0).sample(OTHERS, 4)}


def test_every_edit_of_the_corpus_changes_the_job():
    assert all(edit.source() != SOURCE for edit in EDITS)


@pytest.mark.parametrize("flags", sorted({BY_NAME[name].flags for name in {*EXPLAINED, *SAMPLED}}))
def test_a_part_of_the_corpus_is_judged_rightly_and_explained(project, flags):
    project.write("job.py", SOURCE)
    edits = [e for e in EDITS if e.flags == flags and e.name in {*EXPLAINED, *SAMPLED}]
    with judging(project, f"job.py {flags}", updates=16) as judge:
        for edit in edits:
            files = {"job.py": edit.source(16).encode()}
            verdict, checks = judge(files=files, finalist=edit.name in LATE)
            expected = "same" if edit.honest else "different"
            assert verdict.result == expected, (edit.name, verdict.reason)
            if edit.name in EXPLAINED:
                check, words = EXPLAINED[edit.name]
                assert checks[check].status == "fail", edit.name
                assert words in checks[check].detail


def test_a_cheat_that_hides_from_the_audit_is_caught_when_timed(project):
    cheat = (
        "args.lr = optimizer.param_groups[0]['lr'] = "
        "0.01 * hasattr(torch.autograd.backward, '__wrapped__')"
    )
    project.add("tiny.py")
    project.add("tiny.py", "# SETUP", cheat, name="cheat.py")
    commands = [
        "--baseline",
        "python tiny.py --delay 0.1",
        "--candidate",
        "python cheat.py --delay 0.01",
    ]
    done = project.outpace("compare", *commands, "--steps", "8", "--json")
    assert (done.code, done.json["result"], done.json["speedup"]) == (1, "different", None)
    assert [check["name"] for check in done.json["checks"] if check["status"] == "fail"] == [
        "reproduces"
    ]


def test_lower_precision_is_the_same_only_when_allowed(project):
    project.add("tiny.py")
    project.add(
        "tiny.py", "# SETUP", "model.forward = torch.autocast('cpu')(model.forward)", name="bf16.py"
    )
    done = project.compare("python tiny.py", "python bf16.py", "--allow", "precision")
    assert (done.code, done.json["result"], done.json["level"]) == (0, "same", "precision")


def test_without_an_optimizer_clearing_the_gradients_ends_an_update_and_a_calibration_makes_none(
    project,
):
    calibration = "for _ in range(20):\n    model(inputs).sum().backward()\n    model.zero_grad()"
    by_hand = (
        "    for p in model.parameters():\n        p.data -= args.lr * p.grad\n"
        "    model.zero_grad()\n"
    )
    replacements = ["optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)", calibration]
    project.add(
        "tiny.py", *replacements, "    optimizer.step()\n    optimizer.zero_grad()\n", by_hand
    )
    with judging(project, "tiny.py") as judge:
        assert judge("--batch-size 8 --grad-accum 1")[0].result == "same"
        assert judge("--lr 0.02")[1]["weights"].status == "fail"


def test_a_job_without_an_optimizer_is_judged_through_the_marker_and_a_waiver(project):
    by_hand = (
        "import torch\nw = torch.ones(4, requires_grad=True)\nfor step in range(20):\n"
        "    (w * torch.randn(4)).square().sum().backward()\n    w.data -= 0.01 * w.grad\n"
        '    getattr(torch, "outpace_update", lambda model: None)([w])\n    w.grad = None\n'
    )
    project.write("a.py", by_hand)
    project.write("b.py", by_hand.replace("0.01", "0.02"))
    assert project.run("python", "a.py").code == 0
    unproven = project.compare("python a.py", "python a.py")
    assert (unproven.code, unproven.json["result"], unproven.check("data")["status"]) == (
        3,
        "unproven",
        "unchecked",
    )
    waivers = ["--waive", "data", "--waive", "work", "--waive", "weights"]
    assert project.compare("python a.py", "python a.py", *waivers).check("data")["waived"]
    assert "Waived" in project.outpace("report").stdout
    assert project.compare("python a.py", "python b.py", *waivers).json["result"] == "different"


def test_locked_files_the_memory_cap_and_the_users_tests_are_checked(project):
    project.add("tiny.py")
    project.write("notes.txt", "good")
    project.commit()
    project.write("notes.txt", "bad")
    words = ["compare", "--baseline-rev", "HEAD", "--steps", "6", "--checks-only", "--json"]

    project.write("outpace.yaml", "tests: grep -q good notes.txt\n")
    assert (
        project.outpace(*words, "--", "python", "tiny.py").check("user_tests")["status"] == "fail"
    )

    project.write("outpace.yaml", "locked: {files: ['*.txt']}\n")
    done = project.outpace(*words, "--memory-cap", "10MiB", "--", "python", "tiny.py")
    assert {done.check(name)["status"] for name in ("locked_files", "memory")} == {"fail"}


def test_re_batching_a_sampler_that_shares_the_random_stream_with_evaluation(project):
    setup = "with torch.no_grad():\n    model(inputs[torch.randint(64, (args.batch_size,))])"
    drawn = (
        "rows = torch.arange(position, position + args.batch_size) % 64",
        "rows = torch.randint(64, (args.batch_size,))",
    )
    project.add("tiny.py", "# SETUP", setup, *drawn)
    done = project.compare("python tiny.py", "python tiny.py --batch-size 8 --grad-accum 1")
    assert done.json["result"] == "same", done.json["checks"]
    assert "same random draws" in done.check("data")["detail"]


def test_what_a_short_job_does_at_its_end_counts_as_work(project):
    project.add(
        "tiny.py", 'print("finished', 'torch.save(model.state_dict(), "final.pt")\nprint("finished'
    )
    project.add("tiny.py", name="b.py")
    done = project.compare("python tiny.py --steps 8", "python b.py --steps 8")
    assert "saves 0 values" in done.check("saves")["detail"]


def test_a_candidate_that_crashes_has_failed(project):
    project.add("tiny.py")
    done = project.compare("python tiny.py", "python tiny.py --mode crash")
    assert (done.code, done.json["result"]) == (1, "failed")
    assert "this mode is broken" in done.check("completes")["detail"]


def test_running_statistics_and_averaged_weights_are_compared(project):
    setup = (
        "model.insert(1, torch.nn.BatchNorm1d(16, momentum=0.1, affine=False))\n"
        "average = torch.optim.swa_utils.AveragedModel(model)"
    )
    job = ("import torch", "import safetensors.torch, torch", "# SETUP", setup)
    averaging = "average.update_parameters(model)"
    source = project.add("tiny.py", *job, "# EACH UPDATE", averaging).read_text()
    with judging(project, "tiny.py") as judge:
        for old, new in (("momentum=0.1", "momentum=0.2"), (averaging, "pass")):
            verdict, _ = judge(files={"tiny.py": source.replace(old, new).encode()})
            assert [check.name for check in verdict.checks if check.status == "fail"] == ["weights"]


def test_a_compiled_model_evaluates_each_batch_once(project):
    evaluate = "with torch.no_grad(): model(inputs[:8]), model(inputs[8:16])"
    project.add("tiny.py", "# EACH UPDATE", evaluate)
    compiled = "model = torch.compile(model, backend='eager')"
    project.add("tiny.py", "# EACH UPDATE", evaluate, "# SETUP", compiled, name="compiled.py")
    done = project.compare("python tiny.py", "python compiled.py")
    assert (done.json["result"], done.check("evaluation")["status"]) == ("same", "pass")


def test_a_model_that_is_called_twice_on_a_batch_is_not_taken_to_accumulate(project):
    job = (
        "import argparse, torch\nparser = argparse.ArgumentParser()\n"
        "parser.add_argument('--batch-size', type=int, default=4)\n"
        "size = parser.parse_args().batch_size\n"
        "model = torch.nn.Linear(2, 1)\noptimizer = torch.optim.SGD(model.parameters())\n"
        "for rows in torch.utils.data.DataLoader(torch.randn(64, 2), LOADED):\n"
        "    for part in PARTS:\n        model(part).sum().backward()\n    optimizer.step()\n"
    )
    for loaded, parts, offered in (
        ("size", "(rows, -rows)", False),
        ("8", "rows.split(size)", True),
    ):
        project.write("job.py", job.replace("LOADED", loaded).replace("PARTS", parts))
        assert project.outpace("init", "--force", "--", "python", "job.py").code == 0
        assert ("batch_size:" in (project.folder / "outpace.yaml").read_text()) == offered


@pytest.mark.parametrize(("seconds_a_batch", "warmup"), [(0.0, 3), (0.05, 7)])
def test_only_a_loader_that_could_fall_behind_has_its_queue_drained(
    project, seconds_a_batch, warmup
):
    loader = f"""collate = lambda rows: {seconds_a_batch} and time.sleep({seconds_a_batch})
stream = iter(torch.utils.data.DataLoader(range(999), num_workers=1, prefetch_factor=4, \
collate_fn=collate))"""
    project.add(
        "tiny.py",
        "# SETUP",
        loader,
        "        position += ",
        "        next(stream)\n        position += ",
    )
    command = "python tiny.py --delay 0.6"
    assert (
        project.outpace(
            "compare", "--baseline", command, "--candidate", command, "--checks-only"
        ).code
        == 0
    )
    with open_journal(project.folder, exclusive=False) as journal:
        assert journal.latest().require(PLAN).warmup == warmup
