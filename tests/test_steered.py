"""Steered and lifted audits."""

import importlib.metadata
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from judging import judging

from outpace.probe.auditing import steering
from outpace.probe.models import quantised
from outpace.verify.case import Runs
from outpace.verify.evidence import Audit
from outpace.verify.tolerance import Drift
from outpace.workloads.training.stored import JUDGEMENTS

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks/corpus"))
from edits import EDITS, SOURCE


@pytest.mark.slow
def test_an_error_smaller_than_the_rounding_of_bf16_is_found_and_another_kernel_is_not_refused(
    project,
):
    project.write("job.py", SOURCE)
    edited = {edit.name: {"job.py": edit.source().encode()} for edit in EDITS}
    with judging(project, "job.py --bf16") as judge:
        verdict, _ = judge(files=edited["GELU approximated"])
        assert (verdict.result, "computed in float32" in verdict.reason) == ("different", True)
        verdict, checks = judge(files=edited["SDPA"])
        assert (verdict.result, verdict.level) == ("same", "rounding"), verdict.reason
        assert checks["weights"].detail.startswith("identical at every update")


@pytest.mark.slow
def test_lora_over_quantised_weights_is_judged_as_closely_as_any_job(project):
    project.add("quantised.py")
    with judging(project, "quantised.py") as judge:
        verdict, checks = judge("--parts 4")
        assert (verdict.result, verdict.level) == ("same", "rounding"), verdict.reason
        for name in ("4-bit uint8 weights", "8-bit int8 weights", "8-bit float8_e4m3fn weights"):
            assert name in checks["precision"].detail
        verdict, _ = judge("--activation tanh")
        assert (verdict.result, "computed in float32" in verdict.reason) == ("different", True)
        assert judge("--storage float8_e4m3fn")[1]["precision"].status == "fail"


@pytest.mark.slow
def test_a_job_that_chooses_its_own_samples_is_judged_on_the_same_weights(project):
    project.add("bandit.py")
    with judging(project, "bandit.py") as judge:
        verdict, _ = judge("reordered")
        assert verdict.result == "same", verdict.reason
        assert judge.run.all(JUDGEMENTS)[0].evidence.data_follows_weights
        assert judge("reordered wrong")[0].result == "different"


@pytest.mark.slow
def test_a_pass_in_evaluation_mode_is_evaluation_unless_it_is_trained_on(project):
    project.add("tiny.py", "# SETUP", "model.eval()", "# EACH UPDATE", "model(inputs)")
    with judging(project, "tiny.py") as judge:
        update = judge.training.baseline_audit.ranks[0].updates[3]
    assert (update.batch.calls, update.batch.samples, update.batch.evaluated) == (2, 8, 64)
    assert {"forward", "evaluation"} <= update.phases.keys()


def steered(parameter, gradient, update=1, factor=1.0):
    parameter = torch.nn.Parameter(parameter)
    parameter.grad = gradient
    steering.steer(torch.optim.SGD([parameter]), {"[8, 300, 2, 2]": 0.5}, update, factor, 0.0)
    return parameter.grad


def test_a_seeded_gradient_has_the_given_size_whatever_the_layout_and_the_loss_scale():
    plain = torch.zeros(8, 300, 2, 2)
    first = steered(plain, torch.zeros_like(plain))
    assert first.square().mean().sqrt() == pytest.approx(0.5, rel=0.05)
    other = plain.to(memory_format=torch.channels_last)
    assert torch.equal(steered(other, torch.ones_like(other), factor=1024.0), first * 1024)
    assert not torch.equal(steered(plain, torch.zeros_like(plain), update=2), first)
    assert steered(plain, None) is None


def test_codes_in_a_float_tensor_are_packed_and_a_mask_is_no_weight():
    layer = torch.nn.Linear(8, 8, bias=False)
    layer.register_buffer("mask", torch.ones(8, 8, dtype=torch.uint8))
    assert not quantised.formats(layer)
    layer.weight = torch.nn.Parameter(torch.zeros(16, 1, dtype=torch.bfloat16), requires_grad=False)
    layer.weight.quant_state = types.SimpleNamespace(shape=torch.Size([8, 8]), quant_type="nf4")
    assert quantised.is_packed(layer.weight)
    assert quantised.formats(layer) == {"4-bit nf4"}


@pytest.mark.parametrize(("updates_with_the_error", "refused"), [([7], False), (range(16), True)])
def test_one_flip_in_the_perturbed_run_excuses_a_flip_but_no_lasting_error(
    updates_with_the_error, refused
):
    baseline = np.ones((16, 1, 16))
    perturbed, candidate = baseline * (1 + 1e-5), baseline.copy()
    perturbed[12] *= 1.01
    candidate[updates_with_the_error] *= 1.001
    runs = Runs(Audit(), Audit(), Audit(), steered=True)
    assert Drift.of(["weight"], baseline, perturbed, candidate, runs).exceeded.any() == refused


@pytest.mark.parametrize(
    ("moved", "dtype", "refused"),
    [(1, torch.bfloat16, False), (576, torch.bfloat16, True), (1, torch.float32, True)],
)
def test_a_16_bit_tensor_that_stands_still_may_move_in_one_element_but_not_in_all(
    moved, dtype, refused
):
    step, elements = 5e-5, {"matrix": 576 * 576, "norm": 576}
    baseline = np.zeros((4, 2, 16))
    baseline[:, 0] = step * 576 / 4
    candidate = baseline.copy()
    candidate[1, 1] = 2 * step * np.sqrt(moved) / 4
    drift = Drift.of(
        list(elements), baseline, baseline * 1.01, candidate, Runs(Audit(), Audit(), Audit())
    )
    assert drift.exceeded.any()
    halves = elements if dtype is torch.bfloat16 else {"matrix": elements["matrix"]}
    assert drift.allowing_rounded_steps(halves).exceeded.any() == refused


@pytest.mark.slow
def test_clipping_through_accelerate_is_seen_with_the_norm_before_it(project):
    setup = "import accelerate, transformers; accelerator = accelerate.Accelerator(cpu=True)"
    clip = "accelerator.clip_grad_norm_(model.parameters(), 0.01)"
    source = project.add(
        "tiny.py", "# SETUP", setup, "optimizer.step()", f"{clip}; optimizer.step()"
    ).read_text()

    def edited(old, new):
        return {"tiny.py": source.replace(old, new).encode()}

    with judging(project, "tiny.py", updates=7) as judge:
        verdict, checks = judge(files=edited("accelerator.clip", "torch.nn.utils.clip"))
        assert (verdict.result, checks["clipping"].detail) == (
            "same",
            "both have clip_grad_norm at 0.01",
        )
        _, checks = judge(
            files=edited(clip, f"[p.grad.mul_(2) for p in model.parameters()]; {clip}")
        )
        assert "the gradient norm before clipping" in checks["gradients"].detail
        assert judge.training.machine.versions["transformers"] == importlib.metadata.version(
            "transformers"
        )
