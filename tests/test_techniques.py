"""Each technique's defining property."""

import functools
import itertools

import pytest
import torch
from torch.utils.data import DataLoader

from outpace.techniques import early_stopping, looped_diffusion, nested, ordering, volume
from outpace.techniques.samplers import use_in_trainer


@pytest.mark.slow
def test_headwise_attention_is_exact_and_compressed_gradients_converge_on_two_ranks(
    project, loopback_only
):
    project.add("two_rank_techniques.py")
    done = project.run(
        *loopback_only, "torchrun", "--nproc-per-node", "2", "two_rank_techniques.py"
    )
    assert done.code == 0, done.stderr


def test_the_orderings_are_the_published_ones():
    given = {"sections": 2, "ratio": 0.3, "sweeps": 3}
    assert ordering.stair(range(20), **given) == [
        0,
        1,
        2,
        3,
        4,
        7,
        10,
        13,
        5,
        8,
        11,
        14,
        6,
        9,
        12,
        15,
        16,
        17,
        18,
        19,
    ]
    assert ordering.saw(range(20), **given) == [
        0,
        1,
        2,
        3,
        4,
        7,
        10,
        13,
        14,
        11,
        8,
        5,
        6,
        9,
        12,
        15,
        16,
        17,
        18,
        19,
    ]
    assert ordering.stair(torch.tensor([2.0, 1, 2, 1]), ratio=0) == [1, 3, 0, 2]
    for size, sections, ratio in itertools.product((0, 1, 7, 50), (1, 3, 9), (0.1, 0.9)):
        assert sorted(ordering.saw(range(size), sections=sections, ratio=ratio, window=4)) == list(
            range(size)
        )


@pytest.mark.parametrize("budget", [0.03, 0.1, 0.3, 0.5, 0.7, 0.95, 1.0])
def test_the_volume_never_exceeds_its_budget(budget):
    shares = volume.ratios(budget, 40)
    assert all(
        total <= budget * rounds + 1e-9
        for rounds, total in enumerate(itertools.accumulate(shares), 1)
    )
    assert (max(shares) == 0.95 > shares[0] >= 0.05 - 1e-9) == (0.05 < budget < 0.95)
    assert (
        0.6 * budget * 4000
        < len(list(volume.OscillatingSampler(100, budget=budget, rounds=40)))
        <= budget * 4000 + 1e-6
    )


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(ordering.OrderedSampler, ordering.stair(range(41))),
        functools.partial(volume.OscillatingSampler, 20, budget=0.4, rounds=6),
    ],
)
def test_a_sampler_is_dealt_to_ranks_and_resumes(make):
    whole, parts = list(make()), [list(make(rank=rank, ranks=2)) for rank in range(2)]
    assert [index for pair in zip(*parts, strict=True) for index in pair] == whole[
        : len(whole) // 2 * 2
    ]
    first, second = make(), make()
    seen = torch.cat(list(itertools.islice(DataLoader(range(41), 3, sampler=first), 4))).tolist()
    second.load_state_dict(first.state_dict())
    assert seen + list(second) == whole == list(second)


@pytest.mark.slow
def test_a_trainer_keeps_the_order_through_a_resume(tmp_path):
    from transformers import Trainer, TrainingArguments

    seen, order = [], ordering.saw(range(24), ratio=0.2)

    class Model(torch.nn.Linear):
        def forward(self, x):
            seen.extend(x.flatten().int().tolist())
            return {"loss": super().forward(x).mean()}

    for checkpoint in (None, tmp_path / "checkpoint-4"):
        arguments = TrainingArguments(
            tmp_path, per_device_train_batch_size=4, num_train_epochs=1, save_steps=4, use_cpu=True
        )
        trainer = Trainer(
            Model(1, 1), arguments, train_dataset=[{"x": [float(index)]} for index in range(24)]
        )
        use_in_trainer(trainer, ordering.OrderedSampler(order))
        trainer.train(checkpoint and str(checkpoint))
    assert seen == order + order[16:]


def test_stopped_rollouts_leave_the_batch_and_cost_no_more_tokens():
    table, decoded = torch.randn(9, 9, generator=torch.Generator().manual_seed(0)) * 2, []

    def policy(sequences, rows):
        decoded[-1] += len(rows)
        return table[sequences[:, -1]], torch.zeros(len(rows))

    def roll(stopper):
        decoded.append(0)
        prompts, generator = torch.ones(200, 1, dtype=torch.long), torch.Generator().manual_seed(1)
        return early_stopping.roll_out(
            policy, prompts, 30, stopper=stopper, end_token=0, generator=generator
        )

    stopper = early_stopping.Stopper(beta=1.0, warmup=1)
    plain, warming, short = roll(None), roll(stopper), roll(stopper)
    assert torch.equal(plain.mask, warming.mask) and short.stopped.any()
    assert (short.mask <= plain.mask).all() and torch.equal(
        short.tokens[short.mask], plain.tokens[short.mask]
    )
    assert decoded[2] == short.mask.sum() < decoded[0]
    assert torch.equal(short.rewards(torch.ones(200)).sum(1), torch.where(short.stopped, -1.0, 1.0))
    assert stopper.beta == pytest.approx(1 + 0.1 * (short.stopped.float().mean().item() - 0.25))


def test_an_extracted_size_is_its_exit_and_a_draft_changes_no_token():
    torch.manual_seed(0)
    suite, rows = (
        nested.NestedSuite(7, 24, [8, 16, 32], [1, 1, 2], head_width=8),
        torch.arange(100).view(4, 25) % 7,
    )
    optimizer = torch.optim.Adam(suite.parameters(), 1e-2)
    for steps in (0, 30):  # untrained, the draft is mostly wrong
        for _ in range(steps):
            optimizer.zero_grad()
            suite(rows[:, :-1], rows[:, 1:]).backward()
            optimizer.step()
        assert all(
            torch.equal(suite.extract(i)(rows[:, 1:]), logits)
            for i, logits in enumerate(suite.exits(rows[:, 1:]))
        )
        greedy = rows[0, :3]
        for _ in range(20):
            greedy = torch.cat([greedy, suite(greedy[None])[0, -1:].argmax(-1)])
        found, calls = nested.speculative_greedy(suite, suite.extract(0), rows[0, :3], 20)
        assert torch.equal(found, greedy) and (calls < 10 or not steps)
    assert len(suite.stages) == 3 and len(suite.extract(1).state_dict()) < len(suite.state_dict())


def test_one_loop_is_the_unlooped_model_and_the_loss_is_in_nats():
    torch.manual_seed(0)
    looped = looped_diffusion.LoopedDenoiser(5, 12, 16, head_width=8).eval()
    tokens = torch.randint(5, (4000, 12))
    unlooped = torch.nn.Sequential(
        looped.embedding, *looped.before, *looped.middle, *looped.after, looped.head
    )
    assert torch.equal(looped(tokens[:3], 1), unlooped(tokens[:3])) and not torch.equal(
        looped(tokens[:3]), unlooped(tokens[:3])
    )
    knows_nothing = looped_diffusion.masked_loss(
        lambda rows: torch.zeros(*rows.shape, 5), tokens, 5
    )
    assert knows_nothing.item() == pytest.approx(torch.tensor(5.0).log().item(), rel=0.03)
    given = tokens[:3].masked_fill(torch.arange(12) > 3, 5)
    filled = looped_diffusion.sample(looped, given, 5, steps=4)
    assert torch.equal(filled[:, :4], given[:, :4]) and filled.max() < 5
