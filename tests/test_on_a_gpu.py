"""The paths that only a GPU takes. `make bench-gpu` runs these."""

import pytest
import torch

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
]

ON_THE_GPU = ("# Unseeded on purpose", 'torch.set_default_device("cuda")\n# Unseeded on purpose')
MODES = """
side_stream, square = torch.cuda.Stream(), torch.ones(4096, 4096)
torch.backends.cuda.matmul.allow_tf32 = args.mode == "tf32"
if args.mode == "math":
    torch.backends.cuda.enable_flash_sdp(False)
"""
EACH_UPDATE = """
    if args.mode == "unawaited":
        with torch.cuda.stream(side_stream):
            for _ in range(4):
                square @ square
    if args.mode == "hungry":
        torch.empty(2**30, dtype=torch.uint8)
        torch.cuda.reset_peak_memory_stats()
"""


@pytest.fixture
def job(project):
    project.add("tiny.py", *ON_THE_GPU, "# SETUP", MODES, "    # EACH UPDATE", EACH_UPDATE)
    return project


def test_work_left_on_another_stream_is_timed_and_the_clocks_agree(job):
    words = [
        "--baseline",
        "python tiny.py",
        "--candidate",
        "python tiny.py --mode unawaited",
        "--steps",
        "40",
    ]
    done = job.outpace("compare", *words, "--json")
    assert (done.json["result"], done.json["speed"], done.check("clocks")["status"]) == (
        "same",
        "slower",
        "pass",
    )
    measured = done.json["measurement"]
    assert (
        not measured["interleaved"]
        and measured["reserved_bytes"][1] >= measured["peak_bytes"][1] > 2**26
    )
    assert done.json["machine"]["gpus"][0].startswith("GPU-") and done.json["gpu_hours"] > 0


@pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability()[0] < 8, reason="it has no TF32"
)
def test_tf32_is_another_precision_and_an_attention_kernel_is_not(job):
    done = job.compare("python tiny.py --mode math", "python tiny.py --mode tf32")
    assert (done.json["result"], done.check("precision")["status"]) == ("different", "fail")
    assert (
        "tf32" in done.check("precision")["detail"]
        and "SDPA" not in done.check("precision")["detail"]
    )


def test_the_memory_cap_makes_an_allocation_fail(job):
    job.write(
        "outpace.yaml",
        "command: python tiny.py\nsettings:\n  mode: {flag: --mode, values: [hungry]}\n",
    )
    done = job.outpace("optimize", "--memory-cap", "512MiB", "--no-rewrites", "--json")
    (trial,) = done.json["trials"]
    assert (trial["fate"], trial["cause"]) == ("out_of_memory", "device_oom") and trial[
        "needed_bytes"
    ] > 2**30
