"""A change of layout is judged against DDP, on two real gloo ranks."""

import pytest

pytestmark = pytest.mark.slow


def compare(project, prefix, kind, layout):
    project.add("sharded.py")
    commands = (f"torchrun --nproc-per-node 2 sharded.py {kind} {side}" for side in ("ddp", layout))
    return project.compare(*commands, prefix=prefix)


@pytest.mark.parametrize("kind", ["dense", "experts"])
@pytest.mark.parametrize("layout", ["fsdp", "tensor"])
def test_another_layout_computes_the_same(project, loopback_only, kind, layout):
    done = compare(project, loopback_only, kind, layout)
    assert done.json["result"] == "same", done.json
    assert {done.check(name)["status"] for name in ("data", "gradients", "weights", "replicas")} == {"pass"}


@pytest.mark.parametrize(("kind", "layout"), [("dense", "tensor_unreduced"), ("experts", "unreduced")])
def test_a_missing_all_reduce_is_different(project, loopback_only, kind, layout):
    done = compare(project, loopback_only, kind, layout)
    assert (done.json["result"], done.check("gradients")["status"]) == ("different", "fail"), done.json


def compare_staged(project, prefix, baseline, candidate, *more):
    project.add("staged.py")
    project.environment["DS_ACCELERATOR"] = "cpu"
    commands = (f"torchrun --nproc-per-node 2 staged.py {side}" for side in (baseline, candidate))
    return project.compare(*commands, *more, prefix=prefix)


@pytest.mark.parametrize(
    ("baseline", "candidate"),
    [
        ("ddp", "pipeline"),
        ("pipeline", "pipeline_early"),
        ("ddp --clip 0.2", "zero3 --clip 0.2"),
        ("zero2 --clip 0.2", "zero0 --clip 0.2"),
        ("zero1", "ddp"),
    ],
)
def test_pipelines_and_zero_compute_the_same(project, loopback_only, baseline, candidate):
    done = compare_staged(project, loopback_only, baseline, candidate)
    assert done.json["result"] == "same", done.json.get("summary", done.stderr)
    assert {done.check(name)["status"] for name in ("data", "loss", "gradients", "weights", "optimizer")} == {"pass"}


@pytest.mark.parametrize(
    ("baseline", "candidate", "check"),
    [
        ("ddp", "pipeline_unscaled", "gradients"),
        ("zero2 --clip 0.2", "zero2 --clip 0.1", "clipping"),
        ("fsdp", "fsdp_forgetful", "work"),
        ("ddp", "fsdp_bf16", "precision"),
    ],
)
def test_what_a_layout_gets_wrong_is_named(project, loopback_only, baseline, candidate, check):
    done = compare_staged(project, loopback_only, baseline, candidate)
    assert (done.json["result"], done.check(check)["status"]) == ("different", "fail"), done.stderr
