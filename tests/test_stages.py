import sys

import pytest
from judging import session_in

from outpace.job.command import Command
from outpace.stages.init import job_for

pytestmark = pytest.mark.slow


def test_init_doctor_and_search_one_by_one_end_in_no_gain(project):
    project.add("tiny.py")
    script = (
        "#!/bin/bash\nexport PYTHONPATH=.\nBS=4\n"
        "python tiny.py \\\n  --batch-size $BS --lr 0.02 --steps 12 > log\n"
    )
    project.write("run.sh", script).chmod(0o755)

    job = project.outpace("init", "--json", "--", "./run.sh").json["job"]
    assert (
        job["settings"]["batch_size"] | {"file": "run.sh", "current": 4, "values": [8]}
        == job["settings"]["batch_size"]
    )
    assert job["settings"]["grad_accum"]["balances"] == "batch_size"
    assert job["locked"]["global_batch"] == 8
    assert "--lr" in job["locked"]["optimizer"]
    assert project.outpace("init", "--", "./run.sh").code == 2

    found = project.outpace("doctor", "--json").json
    assert sum(found["phase_shares"].values()) == pytest.approx(1)
    assert (
        min(found["phase_shares"][phase] for phase in ("data", "forward", "backward", "optimizer"))
        > 0
    )
    assert (found["parameters"], found["repeats"], found["peak_source"]) == (
        161,
        "bitwise",
        "measured",
    )
    # 8 samples through 8x16 and 16x1 weights, forward, and backward but for the input's gradient.
    flops = found["mfu"] * found["peak_flops"] * found["update_seconds"]
    assert flops == pytest.approx(2 * 8 * (2 * 8 * 16 + 3 * 16))
    assert found["search"]["trials"] >= 1

    done = project.outpace("search", "--trials", "0", "--json")
    assert "auditing" not in done.stderr
    assert (done.code, done.json["result"], done.json["changes"], done.json["speedup"]) == (
        0,
        "same",
        [],
        None,
    )
    assert "No gain found" in project.outpace("report").stdout
    assert project.outpace("report", "--recheck").code == 0
    assert project.outpace("apply", "--json").json["files"] == []
    assert not (project.folder / "log").exists()


def test_steps_that_a_loss_scale_skips_are_not_taken_for_accumulation(project):
    setup = "scaler = torch.amp.GradScaler('cpu', init_scale=2.0**127)"
    scaled = (
        "(loss / args.grad_accum).backward()",
        "scaler.scale(100 * loss / args.grad_accum).backward()",
    )
    project.add(
        "tiny.py",
        "# SETUP",
        setup,
        *scaled,
        "optimizer.step()",
        "scaler.step(optimizer); scaler.update()",
    )
    assert (
        project.outpace("init", "--json", "--", "python", "tiny.py").json["job"]["locked"][
            "global_batch"
        ]
        == 8
    )


PREFETCHING = """
import threading
fetching, fetched = threading.Event(), threading.Event()

class Slow(torch.utils.data.IterableDataset):
    def __iter__(self):
        fetching.set()
        yield fetched.wait()

threading.Thread(target=lambda: list(torch.utils.data.DataLoader(Slow())), daemon=True).start()
fetching.wait()
"""


def test_a_thread_that_prefetches_hides_no_sample(project):
    project.add("tiny.py", "# SETUP", PREFETCHING)
    assert (
        project.outpace("init", "--json", "--", "python", "tiny.py").json["job"]["locked"][
            "global_batch"
        ]
        == 8
    )


def test_another_command_keeps_to_the_editable_files(project):
    project.add("tiny.py")
    project.write("outpace.yaml", "command: python tiny.py --steps 9\neditable: []\n")
    command = Command.from_words([sys.executable, "tiny.py", "--steps", "8"])
    with session_in(project.folder) as session:
        job = job_for(session, command, {})
    assert (job.launch, job.editable) == (command, [])


def test_a_hugging_face_trainer_is_understood_and_judged(project):
    project.add("trainer.py")
    config = (
        "output_dir: out\nper_device_train_batch_size: 2\n"
        "gradient_accumulation_steps: 2\nmax_steps: 100\n"
    )
    project.write("a.yaml", config + "activation_checkpointing: true\neval_strategy: epoch\n")
    project.write(
        "b.yaml",
        config.replace("size: 2", "size: 4").replace("steps: 2", "steps: 1")
        + "eval_strategy: epoch\n",
    )

    settings = project.outpace("init", "--json", "--", "python", "trainer.py", "a.yaml").json[
        "job"
    ]["settings"]
    assert settings["per_device_train_batch_size"]["values"] == [4]
    assert settings["activation_checkpointing"]["values"] == [False]
    assert settings["torch_compile"]["file"] == "a.yaml"

    # The rehearsal's length would follow the machine's speed.
    shortest = "import outpace.workloads.training.shortening as s; s._LONGEST_SPAN = 3"
    sides = ["--baseline", "python trainer.py a.yaml", "--candidate", "python trainer.py b.yaml"]
    done = project.outpace_with(shortest, "compare", *sides, "--checks-only", "--json", "--steps=8")
    assert (done.json["result"], done.json["level"]) == ("same", "rounding"), done.json["checks"]
    assert {
        done.check(name)["status"] for name in ("data", "gradients", "evaluation", "resumes")
    } == {"pass"}
