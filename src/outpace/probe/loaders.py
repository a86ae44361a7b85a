"""How many samples DataLoaders gave, how many batches their workers keep ready, and how long one takes them."""

from __future__ import annotations

import functools
import mmap
import os
from collections.abc import Callable
from time import perf_counter
from typing import Any

import torch
from torch.utils.data._utils import fetch

_SLOTS = 251
"""Workers add to a slot by their process id, and so seldom to the same one."""


class Workers:
    def __init__(self) -> None:
        self.loaded_samples = 0
        self._queued_batches = 0
        self._all_forked = True
        self._totals: Any = memoryview(mmap.mmap(-1, 16 * _SLOTS)).cast("d")  # shared with forked children

    def install(self) -> None:
        for fetcher in (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher):
            fetcher.fetch = self._timed(fetcher.fetch, os.getpid())

    def _timed(self, original: Callable[..., Any], parent: int) -> Callable[..., Any]:
        @functools.wraps(original)
        def timed(*args: Any) -> Any:
            started, batch = perf_counter(), original(*args)
            if os.getpid() != parent:
                slot = 2 * (os.getpid() % _SLOTS)
                self._totals[slot] += perf_counter() - started
                self._totals[slot + 1] += 1
            return batch

        return timed

    def see(self, iterator: Any) -> None:
        if torch.is_grad_enabled():
            self.loaded_samples += getattr(iterator._index_sampler, "batch_size", None) or 0
        if torch.is_grad_enabled() and iterator._num_workers:
            self._queued_batches = max(self._queued_batches, iterator._num_workers * iterator._prefetch_factor)
            workers = getattr(iterator, "_workers", [None])
            self._all_forked &= all(getattr(getattr(w, "_popen", None), "method", "") == "fork" for w in workers)

    def summary(self) -> dict[str, Any]:
        seconds, batches = sum(self._totals[::2]), sum(self._totals[1::2])
        each = seconds / batches if batches and self._all_forked else None
        return {"queued_batches": self._queued_batches, "worker_batch_seconds": each}
