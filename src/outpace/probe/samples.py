"""Light fingerprints: a few values of some gradients and weights, cheap enough for timed runs."""

from __future__ import annotations

from typing import Any

import torch

from . import channel, device

_TENSORS = 24
_VALUES = 32
_BLOCK = 1 << 17
_Span = tuple[int, int, int]


class Sampler:
    """Samples gradients and weights at each update.

    The values stay on the device until they are drained, so sampling never waits for the device.
    """

    def __init__(self) -> None:
        self._chosen: dict[int, list[tuple[Any, Any]]] = {}
        self._shards: dict[int, list[tuple[Any, Any]]] = {}
        self._gradients: dict[int, list[Any]] = {}
        self._updates: list[tuple[_Span, _Span]] = []
        self._blocks: list[Any] = []
        self._used = _BLOCK

    def see_gradients(self, optimizer: Any, scale: Any) -> None:
        values = [_take(p.grad, index) for p, index in self._choose(optimizer)]
        self._gradients[id(optimizer)] = (
            values if scale is None else [v / scale.to(v.device) for v in values]
        )

    def see_shard(self, engine: Any, optimizer: Any) -> None:
        """Sample the gradients of the flat shards that a ZeRO optimizer holds only in its step."""
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        shards = [p for p in parameters if p.numel()][:_TENSORS]
        seen = self._shards.setdefault(id(engine), [])
        for shard in shards[: max(0, _TENSORS - len(seen))]:
            if id(shard) not in self._chosen:
                self._chosen[id(shard)] = [
                    _with_index(shard, torch.Generator().manual_seed(0), 8 * _VALUES)
                ]
            seen += self._chosen[id(shard)]
            self._gradients.setdefault(id(engine), []).append(_take(shard.grad, seen[-1][1]))

    def end_update(self, optimizer: Any) -> None:
        chosen = self._shards.get(id(optimizer)) or self._choose(optimizer)
        self._shards = {}
        weights = [_take(p, index) for p, index in chosen]
        self._updates.append(
            (self._keep(self._gradients.get(id(optimizer), [])), self._keep(weights))
        )
        self._gradients = {}

    def drain(self) -> list[dict[str, str]]:
        """Return the packed samples of each update since the last call, and forget them."""
        updates = self._updates
        self._updates = []
        packed = [
            {"sampled_gradients": self._pack(g), "sampled_weights": self._pack(w)}
            for g, w in updates
        ]
        self._used = 0 if self._blocks else _BLOCK
        self._blocks = self._blocks[-1:]
        return packed

    def _keep(self, tensors: list[Any]) -> _Span:
        """Copy the values into a large block, and return their span.

        Many small, long-lived tensors would fragment the job's heap.
        """
        if not tensors:
            return 0, 0, 0
        first_device = tensors[0].device
        values = torch.cat([t if t.device == first_device else t.to(first_device) for t in tensors])
        if self._used + len(values) > _BLOCK:
            self._blocks.append(values.new_empty(_BLOCK, dtype=torch.float32))
            self._used = 0
        start = self._used
        self._used = self._used + len(values)
        self._blocks[-1][start : self._used] = values
        return len(self._blocks) - 1, start, self._used

    def _pack(self, span: _Span) -> str:
        block, start, end = span
        return channel.pack(self._blocks[block][start:end].tolist() if end else [])

    def _choose(self, optimizer: Any) -> list[tuple[Any, Any]]:
        if id(optimizer) not in self._chosen:
            parameters = [
                p for group in optimizer.param_groups for p in group["params"] if p.requires_grad
            ]
            parameters = [p for p in parameters if device.local(p).numel()]
            generator = torch.Generator().manual_seed(0)
            order = torch.randperm(len(parameters), generator=generator, device="cpu").tolist()
            self._chosen[id(optimizer)] = [
                _with_index(parameters[i], generator) for i in order[:_TENSORS]
            ]
        return self._chosen[id(optimizer)]


def _with_index(parameter: Any, generator: Any, values: int = _VALUES) -> tuple[Any, Any]:
    size = device.local(parameter).numel()
    index = torch.randint(size, (values,), generator=generator, device="cpu")
    return parameter, index.to(parameter.device)


def _take(tensor: Any, index: Any) -> Any:
    if tensor is None or tensor.is_sparse or not tensor.numel():  # offloaded to a disk
        return torch.zeros_like(index, dtype=torch.float32)
    return device.local(tensor).take(index)
