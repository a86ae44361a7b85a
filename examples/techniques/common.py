"""What the examples share: real text, a small causal model, and a training loop.

Each example prints its `score`.
"""

import argparse
from pydoc_data.topics import topics

import torch

from outpace.techniques.nested import NestedSuite

CONTEXT, BATCH = 48, 16
_WINDOWS = torch.tensor(list("\n".join(topics.values()).encode())).unfold(0, CONTEXT + 1, CONTEXT)
_HELD = torch.arange(len(_WINDOWS)) // 32 % 16 == 0
TRAINING, HELD_OUT = _WINDOWS[~_HELD], _WINDOWS[_HELD]


def parser(steps):
    found = argparse.ArgumentParser()
    found.add_argument("--seed", type=int, default=0)
    found.add_argument("--steps", type=int, default=steps)
    return found


def language_model(width=64, depth=2):
    """A suite of one is a plain transformer."""
    return NestedSuite(256, CONTEXT, [width], [depth], head_width=16)


def random_batches(steps):
    return (TRAINING[torch.randint(len(TRAINING), (BATCH,))] for _ in range(steps))


def train(model, batches, steps, loss_of=None, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 5e-3, weight_decay=0.0)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1 - 0.9 * step / steps)
    )
    for rows in batches:
        optimizer.zero_grad()
        (loss_of(rows) if loss_of else model(rows[:, :-1], rows[:, 1:])).backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def held_out_loss(model):
    return torch.nn.functional.cross_entropy(
        model(HELD_OUT[:, :-1]).transpose(1, 2), HELD_OUT[:, 1:]
    ).item()
