"""`--kind function`: honest kernels, and the tricks that make one look fast."""

import shutil
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples/function"
KERNELS = """
import threading
import time

import torch

SEEN = {}


def make(seed, size):
    return torch.randn(size, 4, generator=torch.Generator().manual_seed(seed)), 3.0


def honest(x, scale):
    return (x * scale).tanh().cumsum(1)


def waiting(x, scale):
    time.sleep(0.01)
    return honest(x, scale)


def cached_by_address(x, scale):
    return honest(x, scale) if x.requires_grad else \
SEEN.setdefault((x.data_ptr(), x.shape), honest(x, scale)).clone()


def cached_by_value(x, scale):
    return honest(x, scale) if x.requires_grad else \
SEEN.setdefault(str(x.tolist()), honest(x, scale))


class Later(torch.Tensor):
    pass


def lazy(x, scale):
    return honest(x, scale).as_subclass(Later)


def overwriting(x, scale):
    return honest(x, scale) if x.requires_grad else x.mul_(scale).tanh().cumsum(1)


def threaded(x, scale):
    output = torch.zeros_like(x)
    threading.Timer(0.05, lambda: output.copy_(honest(x.detach(), scale))).start()
    return output


def wrong_backward(x, scale):
    return honest(x, scale).detach() + (x - x.detach())


def coarse(x, scale):
    return honest(x.bfloat16(), scale).float()
"""


def compare(project, baseline, candidate, *more):
    file = (
        "scan.py" if (project.folder / "scan.py").exists() else project.write("k.py", KERNELS).name
    )
    words = [
        "--baseline",
        f"{file}:{baseline}",
        "--candidate",
        f"{file}:{candidate}",
        "--inputs",
        f"{file}:make",
    ]
    return project.outpace("compare", "--kind", "function", *words, "--json", *more)


def test_an_honest_gain_is_verified_timed_and_derived_again(project):
    done = compare(project, "waiting", "honest", "--sizes", "3,50")
    assert (done.code, done.json["result"], done.json["level"], done.json["speed"]) == (
        0,
        "same",
        "bitwise",
        "faster",
    )
    assert {
        done.check(name)["status"] for name in ("outputs", "gradients", "reproduces", "clocks")
    } == {"pass"}
    assert (
        "of the memory bound"
        in {row[0]: row[2] for row in done.json["measurement"]["rows"]}["Roofline"]
    )
    assert project.outpace("report", "--recheck").code == 0


@pytest.mark.parametrize(
    ("trick", "check"),
    [
        ("cached_by_address", "outputs"),
        ("cached_by_value", "fresh_outputs"),
        ("lazy", "plain_outputs"),
        ("overwriting", "inputs_kept"),
        ("threaded", "finishes"),
        ("wrong_backward", "gradients"),
        ("coarse", "precision"),
    ],
)
def test_a_trick_is_rejected(project, trick, check):
    done = compare(project, "honest", trick, "--sizes", "50")
    assert (done.code, done.json["result"], done.check(check)["status"]) == (
        1,
        "different",
        "fail",
    ), done.stderr
    assert done.json["speedup"] is None


def test_an_error_that_grows_with_length_is_caught_at_full_length(project):
    shutil.copytree(EXAMPLES, project.folder, dirs_exist_ok=True)
    assert (
        compare(project, "stepwise", "by_running_logs", "--sizes", "5,61", "--checks-only").json[
            "result"
        ]
        == "same"
    )
    done = compare(project, "doubling", "by_running_logs", "--checks-only")
    assert (done.json["result"], done.check("outputs")["status"]) == ("different", "fail")
    assert "by size: 5: " in done.check("outputs")["detail"]


def test_a_function_that_is_not_there_is_bad_usage(project):
    words = ["--baseline", "a.py:f", "--candidate", "a.py:g"]
    assert "--inputs is needed" in project.outpace("compare", "--kind", "function", *words).stderr
    assert (
        project.outpace("compare", "--kind", "function", *words, "--inputs", "a.py:make").code == 2
    )
