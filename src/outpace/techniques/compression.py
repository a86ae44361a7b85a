"""Gradient compression as DDP communication hooks.

One hook sends 8 bits a value, and the other 1 bit with error feedback (after 1-bit Adam):

    model.register_comm_hook(EightBit(), eight_bit_hook)

    optimizer = OneBitAdam(model.parameters(), warmup=100)
    model.register_comm_hook(optimizer, one_bit_hook)

Each rank averages one share of a bucket and sends it back, compressed both ways. The hooks wait for
that, so they give up DDP's overlap with the backward pass, and pay off only on a slow network.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

__all__ = ["EightBit", "OneBitAdam", "eight_bit_hook", "one_bit_hook"]

_BLOCK = 256
"""The number of values that share one float32 scale."""


@dataclass
class EightBit:
    """The state of `eight_bit_hook`."""

    group: Any = None
    bytes_sent: int = 0
    """The bytes that this rank has sent to the others."""


class OneBitAdam(torch.optim.Optimizer):
    """AdamW whose momentum `one_bit_hook` reduces in one bit, after `warmup` ordinary updates.

    After the warm-up the variance is frozen, and a parameter's `grad` holds the reduced momentum,
    so do not clip it. A step is then at most `lr`, since a sign's noise over a tiny frozen variance
    would have no bound.

    The hook's error feedback is not saved with the state. The hook adds the momentum at each
    reduction, so accumulate under `no_sync`, and use no `GradScaler`.
    """

    def __init__(
        self,
        parameters: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        warmup: int,
        group: Any = None,
    ) -> None:
        if warmup < 2:  # DDP rebuilds its buckets after the first update
            raise ValueError(f"warmup must be 2 or more, not {warmup}")
        super().__init__(
            parameters, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        )
        self.warmup = warmup
        self.group = group
        self.bytes_sent = 0
        self._errors: dict[int, list[Tensor | float]] = {}

    @torch.no_grad()
    def step(self, closure: Callable[[], Tensor] | None = None) -> Tensor | None:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(self._direction(parameter, group), alpha=group["lr"])
        return loss

    def _direction(self, parameter: Tensor, group: dict[str, Any]) -> Tensor:
        state = self.state[parameter]
        first, second = group["betas"]
        if not state:
            state.update(
                step=0, momentum=torch.zeros_like(parameter), variance=torch.zeros_like(parameter)
            )
        state["step"] += 1
        if frozen := state["step"] > self.warmup:
            state["momentum"].copy_(parameter.grad)
        else:
            state["momentum"].lerp_(parameter.grad, 1 - first)
            state["variance"].lerp_(parameter.grad.square(), 1 - second)
        scale = (state["variance"] / (1 - second ** min(state["step"], self.warmup))).sqrt()
        direction = state["momentum"] / (1 - first ** state["step"]) / (scale + group["eps"])
        return direction.clamp(-1, 1) * (scale > 0) if frozen else direction


def eight_bit_hook(state: EightBit, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Average a bucket's gradients over the ranks, in 8 bits a value."""
    state.bytes_sent += _average(bucket.buffer(), _BYTES, state.group, None)
    return _done(bucket.buffer())


def one_bit_hook(
    optimizer: OneBitAdam, bucket: dist.GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Average a bucket's gradients during the warm-up, and after it the momentum in one bit."""
    flat = bucket.buffer()
    ranks = dist.get_world_size(optimizer.group)
    if optimizer.state.get(bucket.parameters()[0], {}).get("step", 0) < optimizer.warmup:
        dist.all_reduce(flat.div_(ranks), group=optimizer.group)
        # Count what a ring all-reduce sends.
        optimizer.bytes_sent += 2 * (ranks - 1) * flat.numel() * flat.element_size() // ranks
        return _done(flat)
    decays = {
        id(parameter): group["betas"][0]
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True):
        gradient.lerp_(optimizer.state[parameter]["momentum"], decays[id(parameter)])
    optimizer.bytes_sent += _average(
        flat, _SIGNS, optimizer.group, optimizer._errors.setdefault(bucket.index(), [0.0, 0.0])
    )
    return _done(flat)


class _Code(NamedTuple):
    """Converts between float32 [blocks, values] and [blocks, bytes].

    The last four bytes of each block hold its scale.
    """

    pack: Callable[[Tensor], Tensor]
    unpack: Callable[[Tensor], Tensor]


def _with_scales(payload: Tensor, scales: Tensor) -> Tensor:
    return torch.cat([payload.view(torch.uint8), scales.view(torch.uint8)], 1)


def _scales(packed: Tensor) -> Tensor:
    return packed[:, -4:].contiguous().view(torch.float32)


def _pack_bytes(blocks: Tensor) -> Tensor:
    scales = blocks.abs().amax(1, keepdim=True) / 127
    return _with_scales(
        (blocks / scales.clamp(min=1e-38)).round().clamp(-127, 127).to(torch.int8), scales
    )


def _bits(like: Tensor) -> Tensor:
    return 2 ** torch.arange(8, dtype=torch.uint8, device=like.device)


def _pack_signs(blocks: Tensor) -> Tensor:
    payload = ((blocks >= 0).unflatten(1, (-1, 8)) * _bits(blocks)).sum(2, dtype=torch.uint8)
    return _with_scales(payload, blocks.abs().mean(1, keepdim=True))


def _unpack_signs(packed: Tensor) -> Tensor:
    return torch.where(
        (packed[:, :-4, None] & _bits(packed)).flatten(1) > 0, _scales(packed), -_scales(packed)
    )


_BYTES = _Code(_pack_bytes, lambda packed: packed[:, :-4].view(torch.int8) * _scales(packed))
_SIGNS = _Code(_pack_signs, _unpack_signs)


def _average(flat: Tensor, code: _Code, group: Any, errors: list[Tensor | float] | None) -> int:
    """Average `flat` over the ranks in place, and return the bytes sent.

    `errors` carries what each of the two compressions lost over to the next call.
    """

    def packed(blocks: Tensor, way: int) -> Tensor:
        if errors is None:
            return code.pack(blocks)
        wanted = blocks + errors[way]
        result = code.pack(wanted)
        errors[way] = wanted - code.unpack(result)
        return result

    ranks = dist.get_world_size(group)
    outgoing = packed(F.pad(flat.float(), (0, -len(flat) % (ranks * _BLOCK))).view(-1, _BLOCK), 0)
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    share = packed(code.unpack(incoming).unflatten(0, (ranks, -1)).mean(0), 1)
    dist.all_gather(list(incoming.chunk(ranks)), share, group=group)
    flat.copy_(code.unpack(incoming).flatten()[: len(flat)])
    return int(2 * (ranks - 1) * share.numel())


def _done(tensor: Tensor) -> torch.futures.Future[torch.Tensor]:
    future = torch.futures.Future(devices=[tensor.device] if tensor.is_cuda else None)
    future.set_result(tensor)
    return future
