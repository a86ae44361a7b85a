"""How a rehearsal shortens a job's loops, and which changed code it must see run."""

import sys

import pytest
import torch

from outpace.job import training_loops
from outpace.job.changed_code import ChangedCode
from outpace.job.command import Command
from outpace.job.variant import Variant
from outpace.probe.auditing import printed, sketch
from outpace.probe.rehearsing.loops import NAME, Loops

PLAN = {"span": 3, "last_update": 12, "jumps": True, "ends_epochs": True}


def rehearsed(tmp_path, source, **plan):
    """Run a source whose `update(x)` is the step. Return what it logged, and what was done."""
    source = source if isinstance(source, bytes) else source.encode()
    (tmp_path / "job.py").write_bytes(source)
    line = next(n for n, text in enumerate(source.splitlines(), 1) if b"update(" in text)
    job = Variant(Command.from_text("python job.py"))
    wrapped = training_loops.wrapped(tmp_path, job, [("job.py", line)]).variant.files["job.py"]
    assert len(wrapped.splitlines()) == len(source.splitlines())
    loops = Loops(PLAN | plan)
    log = []

    def update(entry):
        loops.updates += 1
        log.append(entry)

    def save():
        loops.see("saving")
        log.append("saved")

    exec(compile(wrapped, "job.py", "exec"), {NAME: loops, "update": update, "save": save})
    return log, loops.facts


STEPS = """for step in range(5000):  # é
    update(step)
    if (step + 1) % 500 == 0:
        save()
"""


@pytest.mark.parametrize(
    "source",
    [
        STEPS,
        STEPS.replace("\n", "\r\n"),
        "\ufeff" + STEPS,
        STEPS.replace("    ", "\t").rstrip(),
        ("# coding: latin-1\n" + STEPS).encode("latin-1"),
        STEPS.replace("(step + 1) % 500 == 0", "step and not(step + 1) % 500"),
        STEPS.replace("in range(5000)", "in(range(\n5000))"),
    ],
)
def test_a_loop_over_steps_saves_once_early_and_jumps_to_its_last_step(tmp_path, source):
    log, facts = rehearsed(tmp_path, source)
    assert log == [0, 1, 2, "saved", 3, 4999, "saved"]
    assert (facts["length"], facts["periods"]) == ((5000, 1), {"saving": [500]})


def test_a_loop_over_micro_batches_is_shortened_like_one_over_updates(tmp_path):
    source = (
        "for i in range(1, 20001):\n    if i % 4 == 0:\n        update(i // 4 - 1)\n"
        "    if i % 2000 == 0:\n        save()\n"
    )
    assert rehearsed(tmp_path, source) == rehearsed(tmp_path, STEPS)


def test_epochs_are_cut_and_the_second_is_the_last(tmp_path):
    source = "for epoch in range(9):\n    for i in range(99):\n        update(epoch)\n    save()\n"
    assert rehearsed(tmp_path, source)[0] == [0] * 4 + ["saved"] + [8] * 4 + ["saved"]


def test_an_endless_loop_ends_and_the_code_after_it_runs(tmp_path):
    log, facts = rehearsed(tmp_path, "while True:\n    update(0)\nsave()\n")
    assert (log, facts["stopped"]) == ([0] * 12 + ["saved"], True)


def test_a_short_job_runs_as_it_is(tmp_path):
    log, facts = rehearsed(tmp_path, STEPS.replace("5000", "20"), span=160, last_update=326)
    assert (log, facts.keys() & {"stopped", "jumped_after"}) == (list(range(20)), set())


JOB = """import os
class Unused:
    def __init__(self):
        self.size = 1
    def forward(self):
        return 1
def later(step):
    return step
flash = True
def attend(step):
    if flash:
        return 1
    return 2
for step in range(3):
    attend(step)
    if os.environ.get("ABSENT") is None:
        result = 1
    else:
        result = 2
    if step > 500:
        later(step)
    try:
        total = 1
    except ValueError:
        total = 2
"""


def not_run(old, new, removed=False):
    text = JOB if removed else JOB.replace(old, new)
    code = ChangedCode("job.py", text, JOB.replace(old, new) if removed else JOB, removed)
    lines = set()

    def trace(frame, event, argument):
        if event == "line":
            lines.add(frame.f_lineno)
        return trace

    compiled = compile(text, "job.py", "exec")
    tracer = sys.gettrace()
    sys.settrace(trace)
    try:
        exec(compiled, {})
    finally:
        sys.settrace(tracer)
    ran = [number for number, group in enumerate(code.watched) if lines & set(group["job.py"])]
    return code.not_run(ran)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("result = 1", "result = 3", []),
        ("result = 2", "result = 3", []),
        ("total = 2", "total = 3", []),
        ("    return 2", "    return 3", []),
        ("forward(self):\n        return 1", "forward(self):\n        return 4", []),
        ("        later(step)", "        later(0)", ["job.py:21"]),
        ("step > 500", "step > 600", ["job.py:21"]),
        ("return step", "return -step", ["job.py:8"]),
    ],
)
def test_changed_code_that_did_not_run_counts_only_if_it_may_run_later(old, new, expected):
    assert not_run(old, new) == expected


def test_a_removed_branch_that_did_not_run_counts():
    assert not_run("    if step > 500:\n        later(step)\n", "", removed=True) == ["job.py:21"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("step 5: train loss 4.1, val loss 4.2 (0.3 s)", {"val loss": "4.2"}),
        (
            "Test set: Average loss: 0.5, Accuracy: 9800/10000",
            {"test loss": "0.5", "test accuracy": "9800"},
        ),
        ("{'eval_loss': '4.605', 'eval_runtime': '0.31'}", {"eval loss": "4.605"}),
        (
            "Test: [3/3] Time: 0.1 Loss: 6.9 ( 6.91) Acc@1: 0.0 ( 1.25)",
            {"test loss": "6.91", "test acc@1": "1.25"},
        ),
        ("score tensor(1.5e-02)", {"score": "1.5e-02"}),
        ("error: 12ms, loss scale 1024, terror 3", {}),
    ],
)
def test_printed_results_are_told_from_times_and_training_logs(text, expected):
    assert printed.results(text) == expected


def test_an_interval_that_was_brought_forward_keeps_its_real_period(tmp_path):
    source = STEPS.replace("% 500", "% (500 if step < 1 else 3)")
    log, facts = rehearsed(tmp_path, source)
    assert (log[:4], facts["periods"]) == ([0, 1, 2, "saved"], {"saving": [500]})


@pytest.mark.parametrize("test", ["self.current_epoch > 9", "best is not None"])
def test_a_frameworks_counter_and_a_reassigned_name_are_not_fixed(test):
    text = f"best = None\nif {test}:\n    best = 2\n"
    code = ChangedCode("job.py", text, text.replace("2", "1"), removed=False)
    header = [number for number, group in enumerate(code.watched) if group["job.py"] == [2]]
    assert code.not_run(header) == ["job.py:3"]


def test_a_row_wider_than_a_slice_has_the_fingerprint_of_its_values():
    rows = torch.randn(2, 1_100_000, generator=torch.Generator().manual_seed(0))
    (norm, *_), _ = found = sketch.row_fingerprints(rows)
    assert norm == pytest.approx(rows[0].double().norm().item())
    padded = sketch.row_fingerprints(torch.nn.functional.pad(rows, (0, 2_000_000)))
    torch.testing.assert_close(torch.tensor(padded), torch.tensor(found))
