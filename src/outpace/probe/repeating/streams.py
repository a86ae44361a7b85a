"""Gives each kind of draw between the passes a stream of its own, which shapes do not affect.

So a job gets the same timesteps and noise whichever it draws first, and in whatever batches.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable
from typing import Any

import torch

from .. import patching

_KINDS = {
    "rand": "uniform",
    "rand_like": "uniform",
    "randn": "normal",
    "randn_like": "normal",
    "randint": "integer",
}


class Streams:
    def __init__(self, phase: Callable[[], str]) -> None:
        self._phase = phase
        self._state = 0
        self._generators: dict[str, Any] = {}
        self._rand = torch.rand
        self._randint = torch.randint

    def install(self) -> None:
        for name, kind in _KINDS.items():
            patching.wrap(torch, name)(self._replacing(kind))

    def _replacing(self, kind: str) -> Callable[..., Any]:
        def replaced(draw: patching.Original, /, *args: Any, **kwargs: Any) -> Any:
            in_a_worker = torch.utils.data.get_worker_info() is not None
            if self._phase() != "between" or kwargs.get("generator") or in_a_worker:
                return draw(*args, **kwargs)
            gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
            with torch.random.fork_rng(gpus):
                drawn = draw(*args, **kwargs)
            on_the_cpu = {"generator": self._generator(kind), "device": "cpu"}
            if kind == "integer":
                values = self._randint(*args, **{**kwargs, **on_the_cpu})
            else:
                values = self._rand(drawn.shape, dtype=torch.float64, **on_the_cpu)
            if kind == "normal":
                values = math.sqrt(2) * torch.erfinv(2 * values - 1)
            with torch.no_grad():
                return drawn.copy_(values)

        return replaced

    def _generator(self, kind: str) -> Any:
        """Return the kind's stream. It starts anew from the job's own whenever that has changed."""
        state = zlib.crc32(bytes(torch.get_rng_state().tolist()))
        if state != self._state:
            self._state = state
            self._generators = {}
        name = f"{kind} {torch.is_grad_enabled()}"
        if name not in self._generators:
            self._generators[name] = torch.Generator().manual_seed(zlib.crc32(name.encode(), state))
        return self._generators[name]
