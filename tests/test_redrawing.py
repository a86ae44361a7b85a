"""First values that are drawn in another shape, and the targets of a loss."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from outpace.probe import channel
from outpace.probe.auditing import sketch, targets
from outpace.probe.auditing.first_values import FirstValues
from outpace.verify import redrawing, regrouping
from outpace.verify.evidence import Audit, Parameter, Rank, Update


class Apart(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(32, 32) for _ in range(3))

    def forward(self, x):
        return torch.cat([self.q(x), self.k(x), self.v(x)], -1)


def built(make, change=lambda model: None):
    torch.manual_seed(0)
    model = make()
    with torch.no_grad():
        change(model)
    named = dict(model.named_parameters())
    initial = {name: channel.pack(sketch.fingerprint(p.detach())) for name, p in named.items()}
    rank = Rank.model_construct(
        updates=[Update.model_construct(initial=initial)],
        parameters={
            name: Parameter(shape=list(p.shape), dtype="float32", trainable=True)
            for name, p in named.items()
        },
    )
    return model, Audit(ranks=[rank])


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (lambda layer: None, None),
        (lambda layer: layer.weight.mul_(1.3), "q.weight"),
        (lambda layer: layer.bias.zero_(), "q.bias"),
        (lambda layer: layer.weight[32:64].copy_(layer.weight[:32]), "the same values"),
    ],
)
def test_one_layer_stands_for_three_if_it_is_drawn_from_the_same_distribution(change, difference):
    ours, baseline = built(Apart)
    theirs, candidate = built(lambda: nn.Linear(32, 96), change)
    pairs = redrawing.pairing(baseline, candidate)
    ranks = []
    for model in (ours, theirs):
        values = FirstValues(pairs)
        values.replace(list(model.parameters()))
        ranks.append(SimpleNamespace(drawn=values.drawn))
    x = torch.randn(4, 32)
    torch.testing.assert_close(ours(x), theirs(x))
    found = redrawing.other_distribution(*ranks)
    assert difference in found if difference else found is None


def test_values_that_were_copied_or_loaded_are_not_replaced():
    ours, baseline = built(Apart)
    swapped = torch.cat([ours.k.weight, ours.q.weight, ours.v.weight])
    _, candidate = built(lambda: nn.Linear(32, 96), lambda layer: layer.weight.copy_(swapped))
    assert redrawing.pairing(baseline, candidate) == ()

    pairs = redrawing.pairing(baseline, built(lambda: nn.Linear(32, 96))[1])
    for model, is_random in ((ours, False), (Apart(), True)):
        values = FirstValues(pairs)
        values.replace(list(model.parameters()))
        seeded = SimpleNamespace(ranks=[SimpleNamespace(drawn=values.drawn)])
        assert redrawing.are_random(baseline, seeded) is is_random


def test_the_same_draws_in_other_roles_count_as_drawn_anew():
    sides = built(Apart)[1], built(lambda: nn.Linear(32, 96))[1]
    assert regrouping.is_drawn_differently(*sides)
    assert regrouping.regrouped(*sides) == ()


def test_targets_add_up_over_batches_and_leave_out_ignored_labels():
    logits = torch.randn(4, 5, requires_grad=True)

    def total(labels, parts):
        pairs = zip(logits.chunk(parts), torch.tensor(labels).chunk(parts), strict=True)
        found = targets.of([sum(F.cross_entropy(*pair) for pair in pairs) / 2])
        return sum(row[1] for row in found), pytest.approx(sum(row[2] for row in found))

    count, whole = total([1, -100, 2, 3], 1)
    assert count == 3
    assert total([3, 1, 2, -100], 2)[1].expected == whole
    assert total([0, -100, 3, 3], 1)[1].expected != whole
