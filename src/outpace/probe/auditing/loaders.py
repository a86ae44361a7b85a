"""Measures DataLoaders: samples loaded, batches kept ready, and a worker's time for a batch."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
from time import perf_counter
from typing import Any

import torch
from torch.utils.data._utils import fetch

from .. import patching

_SLOTS = 251
"""The number of shared totals. A worker picks one by its process id, so two seldom collide."""


class Workers:
    def __init__(self) -> None:
        self.loaded_samples = 0
        self._fetched: dict[int, int] = {}
        self._queued_batches = 0
        self._all_forked = True
        # An anonymous mapping is shared with forked children.
        self._totals: Any = memoryview(mmap.mmap(-1, 16 * _SLOTS)).cast("d")

    def install(self) -> None:
        for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            patching.wrap(fetcher, "fetch")(functools.partial(self._timed, os.getpid()))

    def _timed(self, parent: int, fetch_batch: patching.Original, *args: Any) -> Any:
        started = perf_counter()
        batch = fetch_batch(*args)
        if os.getpid() != parent:
            slot = 2 * (os.getpid() % _SLOTS)
            self._totals[slot] += perf_counter() - started
            self._totals[slot + 1] += 1
        return batch

    def see(self, iterator: Any) -> None:
        if torch.is_grad_enabled():
            self.loaded_samples += getattr(iterator._index_sampler, "batch_size", None) or 0
            self._count(iterator)
        if torch.is_grad_enabled() and iterator._num_workers:
            self._queued_batches = max(
                self._queued_batches, iterator._num_workers * iterator._prefetch_factor
            )
            workers = getattr(iterator, "_workers", [None])
            self._all_forked &= all(
                getattr(getattr(w, "_popen", None), "method", "") == "fork" for w in workers
            )

    def _count(self, iterator: Any) -> None:
        sampler = getattr(iterator._index_sampler, "whole", iterator._index_sampler)
        if not isinstance(iterator._dataset, torch.utils.data.IterableDataset):
            with contextlib.suppress(TypeError):  # it has no length
                self._fetched[len(sampler)] = self._fetched.get(len(sampler), 0) + 1

    def take_fetched(self) -> dict[int, int]:
        """Return the batches that were fetched since the last call, by their loader's length."""
        fetched = self._fetched
        self._fetched = {}
        return fetched

    def summary(self) -> dict[str, Any]:
        seconds = sum(self._totals[::2])
        batches = sum(self._totals[1::2])
        each = seconds / batches if batches and self._all_forked else None
        return {"queued_batches": self._queued_batches, "worker_batch_seconds": each}
