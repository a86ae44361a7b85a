"""PPO rollouts that stop early once their regret is too high (after ESPO, arXiv 2605.29860)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

__all__ = ["Rollout", "Stopper", "roll_out"]

_MOMENTUM = 0.99
_SMOOTHING = 0.9
_CLIP = 5.0
_LEAST_VALUE = 0.2
_GAIN = 0.1


@dataclass
class Stopper:
    """The rule that stops a row when its smoothed regret exceeds `beta` times its value.

    Save it with `dataclasses.asdict`. The paper starts `beta` at 7, and a short run needs 1 to 2.
    The clip at 5 deviations is our own choice.
    """

    beta: float = 7.0
    stop_rate: float = 0.25
    """The share of stopped rows that `beta` is adjusted to reach."""
    warmup: int = 10
    """The number of batches in which nothing stops, while the critic learns."""
    batches: int = 0
    mean: float = 0.0
    square: float = 1.0

    def smoothed(self, before: Tensor, regrets: Tensor) -> Tensor:
        deviation = max(self.square - self.mean**2, 1e-8) ** 0.5
        normalized = ((regrets - self.mean) / deviation).clamp(-_CLIP, _CLIP)
        return _SMOOTHING * before + (1 - _SMOOTHING) * normalized

    def stops(self, smoothed: Tensor, values: Tensor) -> Tensor:
        exceeds = smoothed > self.beta * values.clamp(min=_LEAST_VALUE)
        return exceeds & (self.batches >= self.warmup)

    def learn(self, regrets: Tensor, stopped: Tensor) -> None:
        """Update the regret statistics and `beta`.

        Call it between batches, so that the same rule applies to all rows of a batch.
        """
        kept = _MOMENTUM if self.batches else 0.0
        self.mean = kept * self.mean + (1 - kept) * float(regrets.mean())
        self.square = kept * self.square + (1 - kept) * float(regrets.square().mean())
        if self.batches >= self.warmup:
            self.beta = max(
                0.0, self.beta + _GAIN * (float(stopped.float().mean()) - self.stop_rate)
            )
        self.batches += 1


@dataclass
class Rollout:
    """A batch of rollouts, indexed by row and position. `mask` marks the decoded positions."""

    tokens: Tensor
    logprobs: Tensor
    values: Tensor
    mask: Tensor
    stopped: Tensor

    def rewards(self, outcomes: Tensor) -> Tensor:
        """Return rewards with each row's outcome at its last token. A stop is terminal, with -1."""
        final = torch.where(self.stopped, -1.0, outcomes.float())
        return torch.zeros_like(self.values).scatter(
            1, self.mask.sum(1, keepdim=True) - 1, final[:, None]
        )


@torch.no_grad()
def roll_out(
    policy: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    prompts: Tensor,
    most_tokens: int,
    *,
    stopper: Stopper | None = None,
    end_token: int | None = None,
    generator: torch.Generator | None = None,
) -> Rollout:
    """Sample up to `most_tokens` tokens after each prompt.

    Rows that stop or end leave the batch, which is where time is saved.

    `policy(sequences, rows)` returns the next token's logits and the value for the rows still
    running. `rows` are their indexes in `prompts`, for a policy that keeps a cache.
    """
    size = len(prompts)
    device = prompts.device
    logprobs, values, regrets = torch.zeros(3, size, most_tokens, device=device)
    tokens = prompts.new_zeros(size, most_tokens)
    mask = torch.zeros(size, most_tokens, dtype=torch.bool, device=device)
    stopped = mask[:, 0].clone()
    smoothed = torch.zeros(size, device=device)
    rows = torch.arange(size, device=device)
    # Drawn ahead, so that a row's tokens do not depend on which others have left.
    draw_device = generator.device if generator else device
    draws = torch.rand(size, most_tokens, generator=generator, device=draw_device).to(device)
    for step in range(most_tokens):
        logits, value = policy(torch.cat([prompts[rows], tokens[rows, :step]], 1), rows)
        chances = logits.float().log_softmax(-1)
        totals = chances.exp().cumsum(-1)
        token = torch.searchsorted(
            totals, draws[rows, step, None] * totals[:, -1:], right=True
        ).clamp(max=logits.shape[-1] - 1)
        tokens[rows, step] = token[:, 0]
        logprobs[rows, step] = chances.gather(1, token)[:, 0]
        values[rows, step] = value.float()
        mask[rows, step] = True
        regrets[rows, step] = chances.amax(-1) - logprobs[rows, step]
        ended = tokens[rows, step] == (-1 if end_token is None else end_token)
        if stopper and step < most_tokens - 1:
            smoothed[rows] = stopper.smoothed(smoothed[rows], regrets[rows, step])
            stopped[rows] = stopper.stops(smoothed[rows], value) & ~ended
        rows = rows[~(ended | stopped[rows])]
        if not len(rows):
            break
    if stopper:
        stopper.learn(regrets[mask], stopped)
    return Rollout(tokens, logprobs, values, mask, stopped)
