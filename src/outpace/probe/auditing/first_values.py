"""Gives both sides the same first weights, where they draw them in another order or shape."""

from __future__ import annotations

import math
import zlib
from typing import Any

import torch

from .. import patching
from ..models import model


class FirstValues:
    def __init__(self, plan: list[Any]) -> None:
        """Take each parameter's name, shape and pieces: see `verify.redrawing.Piece`."""
        self._plan = {(name, shape): pieces for name, shape, pieces in plan}
        self._model = model.JobModel()
        self.drawn: list[tuple[str, int, float, float, float]] = []
        """For each piece, the values that it had: see `verify.evidence.Rank.drawn`."""

    def install(self) -> None:
        """Change the job's seed, which shows whether its first values are random at all.

        Its stream also starts again at each new optimizer, however much the model has drawn.
        """
        if not self._plan:
            return
        seed = torch.manual_seed
        seed(torch.initial_seed() + 1)
        for owner in (torch, torch.random):
            patching.wrap(owner, "manual_seed")(lambda original, seed: original(int(seed) + 1))
        patching.after(
            torch.optim.Optimizer, "__init__", lambda *_, **__: seed(torch.initial_seed() + 1)
        )

    def replace(self, parameters: list[Any]) -> None:
        """Overwrite the parameters that are in the plan, once each."""
        if not self._plan:
            return
        self._model.learn(parameters)
        for parameter in parameters:
            key = self._model.names[id(parameter)], str(model.shape_of(parameter))
            if pieces := self._plan.pop(key, None):
                sizes = [stop - start for _, start, stop, _ in pieces]
                for piece, own in zip(pieces, parameter.detach().reshape(-1).split(sizes)):
                    own = own.cpu().double()
                    sums = [float(each.sum()) for each in (own, own.abs(), own.square())]
                    self.drawn.append((piece[0], len(own), sums[0], sums[1], sums[2]))
                values = torch.cat([_seeded(*piece) for piece in pieces])
                parameter.data.copy_(values.view(parameter.shape))


def _seeded(source: str, start: int, stop: int, size: float) -> Any:
    generator = torch.Generator().manual_seed(zlib.crc32(source.encode()))
    uniform = torch.rand(stop, generator=generator, device="cpu", dtype=torch.float32)[start:]
    return (2 * uniform - 1) * (math.sqrt(3) * size)
