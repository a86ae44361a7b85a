"""Leaves batches out of a DataLoader's epochs, and gives each epoch the same random draws."""

from __future__ import annotations

import itertools
import math
import random
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, dataloader, get_worker_info
from torch.utils.data._utils import fetch

from .. import patching
from .loops import MOST_SKIPPED_SAMPLES, Loops

_COMMON_BATCH = 64
"""Evaluation skips a multiple of this many samples, so that most batch sizes skip the same."""


class _Shortened:
    """A DataLoader's sampler, without the batches that the plan skips."""

    def __init__(self, sampler: Any, samples: int, loops: Loops) -> None:
        self.whole = sampler
        self._samples = samples
        self._loops = loops

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def __len__(self) -> int:
        return len(self.whole) - len(self._skipped())

    def __iter__(self) -> Iterator[Any]:
        skipped = self._skipped()
        if skipped and self._is_for_training():
            self._loops.facts["cut_epochs"] = True
        elif skipped:
            self._loops.facts["skipped_samples"] += len(skipped) * self.whole.batch_size
        if skipped and skipped.stop == len(self.whole):
            return itertools.islice(self.whole, skipped.start)
        return (batch for number, batch in enumerate(self.whole) if number not in skipped)

    def _is_for_training(self) -> bool:
        return str(len(self.whole)) in self._loops.plan["skipped_batches"]

    def _skipped(self) -> range:
        plan = self._loops.plan
        if self._is_for_training():
            return range(*plan["skipped_batches"][str(len(self.whole))])
        size = getattr(self.whole, "batch_size", None)
        # Before the first update a loader may be preparing the training data.
        if not (size and plan["most_evaluated"] and self._loops.updates):
            return range(0)
        if len(self.whole) * size > MOST_SKIPPED_SAMPLES:
            return range(0)
        samples = self._samples
        if abs(len(self.whole) * size - samples) >= size:  # a rank's share, or a subset
            samples = (len(self.whole) - 1) * size
        unit = math.lcm(size, _COMMON_BATCH)
        return range(max(0, samples - plan["most_evaluated"]) // unit * unit // size)


def install(loops: Loops) -> None:
    whole = DataLoader._index_sampler.fget

    def shortened(loader: Any) -> Any:
        sampler = whole(loader)
        if isinstance(loader.dataset, IterableDataset):
            return sampler
        try:
            len(sampler)
            return _Shortened(sampler, len(loader.dataset), loops)
        except TypeError:  # it has no length
            return sampler

    DataLoader._index_sampler = property(shortened)
    patching.wrap(dataloader._MultiProcessingDataLoaderIter, "_reset")(_draw_as_new_workers_do)
    patching.wrap(fetch._MapDatasetFetcher, "fetch")(_seeded)


def _draw_as_new_workers_do(
    reset: patching.Original, iterator: Any, loader: Any, first_iter: bool = False
) -> None:
    """Draw the seed that persistent workers do without, so that the next shuffle is the same."""
    if not first_iter:
        torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
    reset(iterator, loader, first_iter)


def _seeded(fetch_batch: patching.Original, fetcher: Any, indices: Any) -> Any:
    """Seed a worker by its epoch's first batch, so that it draws the same if new or persistent.

    Seeding it again later would undo a seed that the dataset sets itself.
    """
    # Each epoch has a new fetcher.
    if get_worker_info() is not None and not hasattr(fetcher, "outpace_is_seeded"):
        fetcher.outpace_is_seeded = True
        seed = zlib.crc32(repr(indices).encode())
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed(seed)
    return fetch_batch(fetcher, indices)
