"""A suite of language models, each inside the next, trained as one.

After Matryoshka, arXiv 2608.09703.
"""

import copy
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from outpace.techniques._layers import Embedding, layers

__all__ = ["NestedSuite", "speculative_greedy"]

Model = Callable[[Tensor], Tensor]
"""A model that maps [batch, tokens] to logits."""

_DISTILLED = 0.3


class NestedSuite(nn.Module):
    """Stages of growing width, each with its own head. Calling it runs the largest model."""

    def __init__(
        self,
        vocabulary: int,
        context: int,
        widths: Sequence[int],
        depths: Sequence[int],
        *,
        head_width: int = 64,
    ) -> None:
        added = [wider - width for width, wider in zip([0, *widths], widths, strict=False)]
        if not widths or len(widths) != len(depths) or min(added) <= 0:
            raise ValueError(f"widths must rise, with a depth for each, not {widths} and {depths}")
        super().__init__()
        self.context = context
        self.embeddings = nn.ModuleList(Embedding(vocabulary, context, width) for width in added)
        self.stages = nn.ModuleList(
            layers(d, w, head_width, causal=True) for w, d in zip(widths, depths, strict=True)
        )
        self.heads = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary)) for width in widths
        )

    def forward(self, tokens: Tensor, targets: Tensor | None = None) -> Tensor:
        """Return the largest model's logits or, with `targets`, the loss of the whole suite."""
        if targets is None:
            return self.heads[-1](self._outputs(tokens)[-1])
        *smaller, largest = (logits.flatten(0, 1).float() for logits in self.exits(tokens))
        targets = targets.flatten()
        loss = F.cross_entropy(largest, targets)
        counted = targets != -100
        teacher = largest.detach().log_softmax(-1)
        for logits in smaller:
            distilled = F.kl_div(
                logits.log_softmax(-1)[counted],
                teacher[counted],
                reduction="batchmean",
                log_target=True,
            )
            loss = (
                loss + (1 - _DISTILLED) * F.cross_entropy(logits, targets) + _DISTILLED * distilled
            )
        return loss

    def exits(self, tokens: Tensor) -> list[Tensor]:
        """Return each model's logits, smallest first."""
        return [
            head(output) for head, output in zip(self.heads, self._outputs(tokens), strict=True)
        ]

    def extract(self, size: int) -> "NestedSuite":
        """Return a copy of the model at exit `size`, counted from 0, without the larger stages."""
        end = range(len(self.stages))[size] + 1
        part = copy.copy(self)
        part._modules = {name: modules[:end] for name, modules in self._modules.items()}
        return copy.deepcopy(part)

    def _outputs(self, tokens: Tensor) -> list[Tensor]:
        outputs: list[Tensor] = []
        for embedding, stage in zip(self.embeddings, self.stages, strict=True):
            fresh = embedding(tokens)
            carried = [
                F.normalize(last, dim=-1) * fresh.norm(dim=-1, keepdim=True)
                for last in outputs[-1:]
            ]
            outputs.append(stage(torch.cat([fresh, *carried], -1)))
        return outputs


@torch.no_grad()
def speculative_greedy(
    large: Model, draft: Model, prompt: Tensor, new_tokens: int, *, ahead: int = 4
) -> tuple[Tensor, int]:
    """Return the large model's greedy continuation of one sequence, and its number of calls.

    `draft` proposes up to `ahead` tokens for each call. No KV cache is kept.
    """
    sequence = prompt[None]
    end = len(prompt) + new_tokens
    calls = 0
    while (known := sequence.shape[1]) < end:
        for _ in range(min(ahead, end - known - 1)):
            sequence = torch.cat([sequence, draft(sequence)[:, -1:].argmax(-1)], 1)
        wanted = large(sequence)[:, known - 1 :].argmax(-1)
        calls = calls + 1
        agreed = int((wanted[:, :-1] == sequence[:, known:]).cumprod(1).sum())
        sequence = torch.cat([sequence[:, :known], wanted[:, : agreed + 1]], 1)
    return sequence[0], calls
