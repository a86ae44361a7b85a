"""Context-parallel attention, a few heads at a time (after UPipe, arXiv 2602.21196).

It saves memory, not time.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["HeadwiseAttention"]


class HeadwiseAttention(nn.Module):
    """Self-attention over a sequence split into equal, consecutive parts among `group`'s ranks.

    The weights are those of ordinary grouped-query attention, under Llama's names. Each rank's
    weight gradients are those of its own tokens, so they are reduced over the group as any other
    layer's are.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        heads_at_once: int | None = None,
        group: Any = None,
        causal: bool = True,
        rotary_base: float | None = 10000.0,
    ) -> None:
        """Create the layer.

        `heads_at_once` must be a multiple of the number of ranks, which is its default. With all
        heads at once, this is Ulysses.
        """
        super().__init__()
        ranks = dist.get_world_size(group)
        kv_heads = kv_heads or heads
        at_once = heads_at_once or ranks
        for name, whole, part in (
            ("width by heads", width, heads),
            ("heads by kv_heads", heads, kv_heads),
            ("heads by heads_at_once", heads, at_once),
            ("heads_at_once by the ranks", at_once, ranks),
        ):
            if whole % part:
                raise ValueError(f"cannot divide {name}: {whole} by {part}")
        self.group = group
        self.causal = causal
        self.rotary_base = rotary_base
        self.head_width = width // heads
        self.q_proj = nn.Linear(width, width, bias=False)
        self.o_proj = nn.Linear(width, width, bias=False)
        self.k_proj, self.v_proj = (
            nn.Linear(width, kv_heads * self.head_width, bias=False) for _ in range(2)
        )
        self._sharing = heads // kv_heads
        self._stages = _stages(heads, kv_heads, ranks, at_once // ranks)

    def forward(self, x: Tensor) -> Tensor:
        """Apply attention. The input and the output are [batch, this rank's tokens, width]."""
        return self.o_proj(
            _Staged.apply(self, x, self.q_proj.weight, self.k_proj.weight, self.v_proj.weight)
        )

    def _stage(self, heads: list[int], x: Tensor, *weights: Tensor) -> Tensor:
        """Return these heads' output, as [heads, batch, this rank's tokens, head width]."""
        shared = [head // self._sharing for head in heads]
        query, key, value = (
            torch.einsum("btw,hdw->hbtd", x, weight.unflatten(0, (-1, self.head_width))[chosen])
            for weight, chosen in zip(weights, (heads, shared, shared), strict=True)
        )
        ranks = dist.get_world_size(self.group)
        # [source rank, this rank's heads, ...] becomes [this rank's heads, batch, all tokens, head
        # width].
        query, key, value = (
            _Exchange.apply(part, self.group)
            .unflatten(0, (ranks, -1))
            .permute(1, 2, 0, 3, 4)
            .flatten(2, 3)
            for part in (self._rotated(query), self._rotated(key), value)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        return _Exchange.apply(
            mixed.unflatten(2, (ranks, -1)).permute(2, 0, 1, 3, 4).flatten(0, 1), self.group
        )

    def _rotated(self, x: Tensor) -> Tensor:
        if self.rotary_base is None:
            return x
        length = x.shape[2]
        half = self.head_width // 2
        positions = torch.arange(length, device=x.device) + dist.get_rank(self.group) * length
        frequencies = self.rotary_base ** (-torch.arange(half, device=x.device) / half)
        angles = positions[:, None] * frequencies
        first, second = x.chunk(2, -1)
        cos = angles.cos().to(x.dtype)
        sin = angles.sin().to(x.dtype)
        return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def _stages(heads: int, kv_heads: int, ranks: int, each: int) -> list[list[int]]:
    """Return each stage's query heads, in the order of the ranks that get them.

    A rank stays with one KV head for as long as it can.
    """
    sharing = heads // kv_heads if kv_heads % ranks == 0 else 1
    return [
        [
            (turn // sharing * ranks + rank) * sharing + turn % sharing
            for rank in range(ranks)
            for turn in range(first, first + each)
        ]
        for first in range(0, heads // ranks, each)
    ]


class _Exchange(torch.autograd.Function):
    """All-to-all along the first dimension, which is its own inverse."""

    @staticmethod
    def forward(context: Any, x: Tensor, group: Any) -> Tensor:
        context.group = group
        received = x.new_empty(x.shape)
        dist.all_to_all_single(received, x.contiguous(), group=group)
        return received

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Exchange.apply(gradient, context.group), None


class _Staged(torch.autograd.Function):
    """Attention that saves only its input, and recomputes each stage for its gradients.

    A plain loop would keep the activations of every stage.
    """

    @staticmethod
    def forward(context: Any, layer: HeadwiseAttention, x: Tensor, *weights: Tensor) -> Tensor:
        kind = x.device.type
        context.layer = layer
        context.autocast = (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
        context.save_for_backward(x, *weights)
        output = x.new_empty(x.shape, dtype=context.autocast[1] if context.autocast[2] else x.dtype)
        by_head = output.unflatten(2, (-1, layer.head_width))
        for heads in layer._stages:
            by_head[:, :, heads] = layer._stage(heads, x, *weights).permute(1, 2, 0, 3)
        return output

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        layer = context.layer
        inputs = [tensor.detach().requires_grad_() for tensor in context.saved_tensors]
        by_head = gradient.unflatten(2, (-1, layer.head_width))
        for heads in layer._stages:
            with torch.enable_grad(), torch.autocast(*context.autocast):
                output = layer._stage(heads, *inputs)
            torch.autograd.backward(output, by_head[:, :, heads].permute(2, 0, 1, 3))
        return None, *(tensor.grad for tensor in inputs)
