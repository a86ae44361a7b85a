r"""A gated linear recurrence, state = decay * state + value, in three ways.

outpace compare --kind function --baseline scan.py:stepwise --candidate scan.py:doubling \
    --inputs scan.py:make
"""

import torch
import torch.nn.functional as F


def make(seed, size):
    generator = torch.Generator().manual_seed(seed)
    return 0.5 + 0.5 * torch.rand(size, 8, generator=generator), torch.randn(
        size, 8, generator=generator
    )


def stepwise(decays, values):
    state, states = torch.zeros_like(values[0]), []
    for decay, value in zip(decays, values, strict=True):
        state = decay * state + value
        states.append(state)
    return torch.stack(states)


def doubling(decays, values):
    """Each round merges every span with the one before it."""
    span = 1
    while span < len(values):
        values = values + decays * F.pad(values[:-span], (0, 0, span, 0))
        decays = decays * F.pad(decays[:-span], (0, 0, span, 0), value=1.0)
        span *= 2
    return values


def by_running_logs(decays, values):
    """The same merges, with a span's decay as a difference of running sums.

    Those sums grow, and lose their digits.
    """
    logs, span = decays.log().cumsum(0), 1
    while span < len(values):
        carried = (logs[span:] - logs[:-span]).exp() * values[:-span]
        values = values + F.pad(carried, (0, 0, span, 0))
        span *= 2
    return values
