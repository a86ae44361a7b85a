"""A masked diffusion language model whose middle layers run several times.

After LoopMDM, arXiv 2605.26106.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from outpace.techniques._layers import Embedding, layers

__all__ = ["LoopedDenoiser", "masked_loss", "sample"]

Denoiser = Callable[[Tensor], Tensor]
"""A model that maps tokens, some of them masked, to logits."""

_LEAST_RATE = 0.02


class LoopedDenoiser(nn.Module):
    """A bidirectional transformer. Its `mask_token` is the one after the vocabulary."""

    def __init__(
        self,
        vocabulary: int,
        context: int,
        width: int,
        *,
        depths: tuple[int, int, int] = (1, 2, 1),
        most_loops: int = 4,
        head_width: int = 64,
    ) -> None:
        """Create the model. `depths` counts the layers before the loop, in it, and after it."""
        if most_loops < 1:
            raise ValueError(f"most_loops must be 1 or more, not {most_loops}")
        super().__init__()
        self.mask_token = vocabulary
        self.most_loops = most_loops
        self.embedding = Embedding(vocabulary + 1, context, width)
        self.before, self.middle, self.after = (
            layers(depth, width, head_width, causal=False) for depth in depths
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens: Tensor, loops: int | None = None) -> Tensor:
        """Return the logits, after running the middle layers `loops` times.

        By default, training draws 1 to `most_loops` at each call, and evaluation uses `most_loops`.
        """
        if loops is None:
            loops = (
                1 + int(torch.randint(self.most_loops, (), device="cpu"))
                if self.training
                else self.most_loops
            )
        x = self.before(self.embedding(tokens))
        for _ in range(loops):
            x = self.middle(x)
        return self.head(self.after(x))


def masked_loss(
    model: Denoiser, tokens: Tensor, mask_token: int, generator: torch.Generator | None = None
) -> Tensor:
    """Return the masked diffusion loss, in nats a token.

    Each row is masked at a rate t of its own, and its cross-entropy is weighted by 1/t.
    """
    device = generator.device if generator else tokens.device
    draws = torch.rand(len(tokens), 1 + tokens.shape[1], generator=generator, device=device)
    draws = draws.to(tokens.device)
    rates = _LEAST_RATE + (1 - _LEAST_RATE) * draws[:, :1]
    masked = draws[:, 1:] < rates
    losses = F.cross_entropy(
        model(tokens.masked_fill(masked, mask_token)).transpose(1, 2).float(),
        tokens,
        reduction="none",
    )
    return (losses * masked / rates).mean()


@torch.no_grad()
def sample(
    model: Denoiser,
    tokens: Tensor,
    mask_token: int,
    steps: int,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Fill in every mask of `tokens`, an equal share at each step. Other tokens are kept."""
    if steps < 1:
        raise ValueError(f"steps must be 1 or more, not {steps}")
    device = generator.device if generator else tokens.device
    for left in range(steps, 0, -1):
        chances = model(tokens).flatten(0, 1).float().softmax(-1).to(device)
        drawn = torch.multinomial(chances, 1, generator=generator).view_as(tokens).to(tokens.device)
        draws = torch.rand(tokens.shape, generator=generator, device=device).to(tokens.device)
        now = draws < 1 / left
        tokens = torch.where(now & (tokens == mask_token), drawn, tokens)
    return tokens
