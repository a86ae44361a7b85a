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
