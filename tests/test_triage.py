"""The failure reader, on the formats that stacks print."""

import subprocess
import sys
import textwrap

import pytest

from outpace.run.failures.triage import read

MIB, GIB = 2**20, 2**30
OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.50 GiB. "
    "GPU 2 has a total capacity of 40.00 GiB "
    "of which 1.00 GiB is free. Of the allocated memory 37.00 GiB is allocated by PyTorch"
)
PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [10.0.0.2]:4411"
TIMEOUT = (
    "[Rank 1] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLGATHER)"
)
SUMMARY = (
    "E0102 api.py:869] failed (exitcode: {}) local_rank: 0\n"
    "torch.distributed.elastic.ChildFailedError:"
)


@pytest.mark.parametrize(
    ("log", "requested", "capacity"),
    [
        (OOM, 1.5 * GIB, 40 * GIB),
        (OOM.replace("CUDA", "XPU").replace("capacity", "capacty"), 1.5 * GIB, 40 * GIB),
        (
            OOM.replace("CUDA", "HIP").replace("is free.", "is free. 3.00 GiB allowed;"),
            1.5 * GIB,
            3 * GIB,
        ),
        (
            (
                "RuntimeError: NPU out of memory. Tried to allocate 512 bytes "
                "(NPU 0; 32.00 GiB total capacity"
            ),
            512,
            32 * GIB,
        ),
        (
            "MPS backend out of memory (max allowed: 9.00 GB). Tried to allocate 20.00 MB on",
            20 * MIB,
            9 * GIB,
        ),
        (
            (
                "RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED "
                "when calling `cublasCreate(handle)`"
            ),
            None,
            None,
        ),
        (
            "DistBackendError: NCCL error in: a.cpp\nLast error:\nCuda failure 2 'out of memory'",
            None,
            None,
        ),
    ],
)
def test_device_memory_is_read_with_its_figures(log, requested, capacity):
    found = read(log)
    assert (found.cause, found.requested_bytes, found.capacity_bytes) == (
        "device_oom",
        requested,
        capacity,
    )


@pytest.mark.parametrize(
    "prefix", ["", "[rank3]: ", " 12: ", "[1,0]<stderr>:", "gpu-07: ", "2026-01-02T03:04:05Z "]
)
@pytest.mark.parametrize("width", [23, 60, 80])
def test_prefixes_and_wrapped_lines_change_nothing(prefix, width):
    for lines in (
        textwrap.wrap(OOM, width),
        [OOM[i : i + width] for i in range(0, len(OOM), width)],
    ):
        found = read("\r\n".join(f"\x1b[31m{prefix}{line}\x1b[0m" for line in lines))
        assert (found.cause, found.requested_bytes, found.capacity_bytes) == (
            "device_oom",
            1.5 * GIB,
            40 * GIB,
        )


def test_ranks_that_write_at_once_are_told_apart():
    ours, theirs = textwrap.wrap(OOM, 50), textwrap.wrap(OOM.replace("1.50", "7.00"), 70)
    lines = [
        line
        for a, b in zip(ours, [*theirs, "", ""], strict=False)
        for line in (f"[rank0]: {a}", f"[rank1]: {b}")
    ]
    assert read("\n".join(lines)).requested_bytes == 1.5 * GIB


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([f"[rank1]: {TIMEOUT}", f"[rank0]: {OOM}", SUMMARY.format(1)], "device_oom"),
        (
            ["torch._dynamo.exc.BackendCompilerFailed: backend='inductor' raised:", OOM],
            "device_oom",
        ),
        (
            [
                SUMMARY.format(-9),
                "slurmstepd: error: Detected 2 oom-kill event(s) in StepId=1.batch",
            ],
            "host_oom",
        ),
        ([f"[rank1]: {PEER}", SUMMARY.format(-9)], "killed"),
        (
            [
                TIMEOUT,
                SUMMARY.format(-6),
                "slurmstepd: error: *** JOB 1 CANCELLED AT 1 DUE TO TIME LIMIT",
            ],
            "communication",
        ),
        ([f"[rank1]: {PEER}", "[rank0]: KeyError: 'labels'", SUMMARY.format(1)], "unknown"),
        ([f"[rank1]: {PEER}", SUMMARY.format(1)], "communication"),
        (
            ["WARNING: CUDA out of memory, retrying with half the batch", "ValueError: no rows"],
            "unknown",
        ),
        (
            [
                '  File "a.py", line 3, in f',
                '    if "CUDA out of memory" in text:',
                "TypeError: not iterable",
            ],
            "unknown",
        ),
        (
            [
                "usage: a.py",
                "a.py: error: argument --lr: invalid float value: 'x'",
                SUMMARY.format(2),
            ],
            "bad_setting",
        ),
        (
            [
                "torch._inductor.exc.InductorError: CppCompileError: C++ compile error",
                f"[rank1]: {PEER}",
            ],
            "compile",
        ),
        (["step 3", "Killed"], "killed"),
        (
            [
                "DistBackendError: NCCL error in: a.cpp (run with NCCL_DEBUG=INFO)",
                SUMMARY.format(-15),
            ],
            "communication",
        ),
        (
            [
                "E0101 select_algorithm.py:9] out of resource: shared memory",
                "*** DUE TO TIME LIMIT ***",
            ],
            "killed",
        ),
        (
            [
                "ValueError: x",
                "W0101 Unable to shutdown, forcefully exiting via 9",
                SUMMARY.format(-9),
            ],
            "unknown",
        ),
        ([f"[rank1]: {PEER}", SUMMARY.format(-11)], "unknown"),
        (
            ["NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory"],
            "communication",
        ),
        (
            ["RuntimeError: unable to write to file </torch_1_2_0>: No space left on device (28)"],
            "host_oom",
        ),
        (["ImportError: libgomp.so.1: cannot allocate memory in static TLS block"], "unknown"),
        (
            ["NCCL version 2.21", "the zoom room killed 9 bugs", "compile=True, timeout=600"],
            "unknown",
        ),
        ([], "unknown"),
    ],
)
def test_the_root_cause_wins(lines, cause):
    assert read("\n".join(lines)).cause == cause


def test_a_fault_of_the_machine_is_marked():
    assert read(
        f"RuntimeError: CUDA error: uncorrectable ECC error encountered\n{TIMEOUT}"
    ).machine_fault
    assert not read(TIMEOUT).machine_fault
    assert not read("a.py:3: UserWarning: CUDA driver initialization failed").machine_fault


def test_the_command_reads_what_torch_really_prints(project):
    crash = subprocess.run(
        [sys.executable, "-c", "import torch; torch.empty(2**58)"], capture_output=True
    )
    project.write("job.log", b"\xff\xff not text\n" + crash.stderr)
    found = project.outpace("triage", "job.log", "--json").json
    assert (found["cause"], found["requested_bytes"], found["capacity_bytes"]) == (
        "host_oom",
        2**60,
        None,
    )
    assert "The host ran out of memory" in project.outpace("triage", "job.log").stdout
    assert project.outpace("triage", "missing.log").code == 2
