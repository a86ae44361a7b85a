"""A job's own model skips the logits that have no label, and the columns that are only padding."""

import pytest
import torch
from test_causes import ran
from test_rewrites import rewritten

from outpace.diagnose.recording import Dataflow
from outpace.probe.locations import Locations
from outpace.probe.profiling.dataflow import DataflowWatcher

JOB = """import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(9, 4), nn.Linear(4, 9)

    def forward(self, ids, scale=1):
        return self.head(self.table(ids) * scale)


torch.manual_seed(0)
model, criterion = Model(), nn.CrossEntropyLoss(ignore_index=0, label_smoothing=0.1)
x = torch.tensor([[1, 2, 3, 0, 0], [4, 5, 0, 0, 0]])
rows = []
model.head.register_forward_hook(lambda _, args, out: rows.append(out.shape))
LOSS
loss.backward()
evaluated = model(x)
"""
CALLERS = "logits = model(x)\nloss = criterion(logits.view(-1, 9), x.view(-1))"


def watched(text, folder):
    where = Locations({"copy": None, "project": str(folder)})
    watcher = DataflowWatcher(where, torch.device("cpu"), [])
    try:
        exec(compile(text, str(folder / "a.py"), "exec"), {})
    finally:
        seen = watcher.report()
    return Dataflow(**seen)


def after_its_profile(text, folder):
    """Return the text as the rewrite leaves it, with the facts that the probe sees."""
    seen = watched(text, folder).logits
    facts = {"loss_location": seen.loss_location, "output_layer": seen.output_layer}
    return rewritten(text, "callers_logits_labelled", ignored_logits_share=0.3, **facts)


@pytest.mark.parametrize(
    ("loss", "labelled"),
    [
        (CALLERS, 5),
        ("loss = criterion(model(x, scale=2).flatten(0, 1), x.flatten()) / 4", 5),
        (
            "logits = model(x)\nshifted = logits[..., :-1, :].contiguous()\n"
            "loss = F.cross_entropy(\n    shifted.view(-1, shifted.size(-1)),\n"
            "    x[:, 1:].reshape(-1),\n    ignore_index=0,\n    reduction='sum',\n)",
            3,
        ),
    ],
)
def test_the_output_layer_gets_only_the_labelled_positions(tmp_path, loss, labelled):
    text = JOB.replace("LOSS", loss)
    before, after = ran(text), ran(after_its_profile(text, tmp_path))
    assert [shape for shape in after["rows"] if shape[-1] == 9] == [(labelled, 9), (2, 5, 9)]
    torch.testing.assert_close(
        *([side["loss"], *(p.grad for p in side["model"].parameters())] for side in (before, after))
    )


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("* scale)", "* scale).tanh()"),
        ("loss.backward()", "loss.backward()\ncorrect = logits.argmax(-1) == x"),
        ("label_smoothing=0.1", "reduction='none'"),
        ("smoothing=0.1)", "smoothing=0.1)\ncriterion = criterion if model else None"),
        ("logits = model(x)", "logits = model(x) / 2"),
        ("logits = model(x)", "logits = model(x).tanh()"),
    ],
)
def test_logits_that_are_changed_or_read_again_are_left_alone(tmp_path, old, new):
    text = JOB.replace("LOSS", CALLERS).replace(old, new).replace("loss.back", "loss.sum().back")
    assert after_its_profile(text, tmp_path) is None


def test_a_model_that_scales_its_logits_in_place_is_stopped(tmp_path):
    new = after_its_profile(JOB.replace("LOSS", CALLERS), tmp_path)
    with pytest.raises(RuntimeError, match="unchanged"):
        ran(new.replace("* scale)", "* scale).div_(2)"))


def test_shifted_logits_in_the_forward_pass_are_selected_too():
    body = (
        "logits = self.head(self.table(ids))[:, :-1]\n        "
        "return F.cross_entropy(logits.reshape(-1, 9), ids[:, 1:].reshape(-1), ignore_index=0)"
    )
    text = JOB.replace("return self.head(self.table(ids) * scale)", body)
    text = text.replace("LOSS", "loss = model(x)")
    after = ran(rewritten(text, "labelled_logits", ignored_logits_share=0.3))
    assert after["rows"][0] == (3, 9)
    torch.testing.assert_close(after["loss"], ran(text)["loss"])


PADDED = """import torch

torch.manual_seed(0)
table = torch.nn.Embedding(9, 2)
ids = torch.tensor([[2, 3, 4, 1, 1, 1, 1, 1, 1], [5, 6, 1, 1, 1, 1, 1, 1, 1]])
tags = ids.masked_fill(ids == 1, -100)
longer = torch.tensor([[2, 3, 4, 5, 1, 1, 1, 1, 1]] * 2)
LOOP
    (table(x) * (x != 1)[..., None]).sum().backward()
"""


@pytest.mark.parametrize(
    ("loop", "length"),
    [
        ("for x in [ids]:", 3),
        ("for step, (x, y, name) in enumerate([(ids, tags, 'a')]):", 3),
        ("for batch in [{'n': torch.ones(2), 'x': ids, 'y': tags}]:\n    x = batch['x']", 3),
        ("for step in range(1):\n    x, y = tuple([ids, tags])", 3),
        ("for x, target in [(ids, longer)]:", 4),
    ],
)
def test_a_batch_is_cut_to_its_longest_sample_or_target(loop, length):
    text = PADDED.replace("LOOP", loop)
    after = ran(rewritten(text, "trim_batches", unused_pad=1, trimmable_share=0.5))
    assert after["x"].shape == (2, length)
    assert torch.equal(after["table"].weight.grad, ran(text)["table"].weight.grad)
    assert rewritten(text, "trim_batches", trimmable_share=0.5) is None


@pytest.mark.parametrize(
    ("factor", "is_unused"),
    [("(x != 1)", True), ("(x != 0)", False), ("(torch.arange(9) < 8)", False)],
)
def test_padding_is_unused_only_if_it_gets_no_gradient(tmp_path, factor, is_unused):
    text = PADDED.replace("LOOP", "for x in [ids]:").replace("(x != 1)", factor)
    seen = watched(text, tmp_path).padding
    assert (seen.token, seen.is_unused) == (1, is_unused)
