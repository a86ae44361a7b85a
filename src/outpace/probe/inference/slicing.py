"""Gives a long job a part of its input: shorter data files, DataLoaders or sequences."""

from __future__ import annotations

import builtins
import functools
import io
import itertools
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .. import imports, patching
from .sequences import Cutter

_KEEPS_A_CACHE = tuple(f"-packages{os.sep}{name}{os.sep}" for name in ("datasets", "fsspec"))


@dataclass
class Reading:
    """What the job has read so far."""

    opened: set[str] = field(default_factory=set)
    loader_length: int = 0
    cutter: Cutter | None = None


def install(config: dict[str, Any], plan: dict[str, Any]) -> Reading:
    """Apply the plan's slice, and watch what the job reads if it may have to be sliced."""
    reading = Reading()
    original = builtins.open

    def opening(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(file, (str, os.PathLike)) and not set(mode) & set("wax+"):
            path = os.fsdecode(os.path.realpath(file))
            if config["copy"]:
                path = path.replace(config["copy"], config["project"], 1)
            if not _may_be_cached():
                reading.opened.add(path)
                file = plan["replaced_files"].get(path, file)
        return original(file, mode, *args, **kwargs)

    if plan["most_seconds"] or plan["replaced_files"]:
        # A partial, like the built-in function, is not bound where a class stores it.
        builtins.open = io.open = functools.partial(opening)
    part = plan["slice"]
    if part["is_of_a_loader"]:
        imports.after("torch", lambda torch: _shorten_loaders(torch, part["records"]))
    elif plan["most_seconds"]:
        imports.after("torch", lambda torch: _count_samples(torch, reading))
    if part["records"] and not (part["files"] or part["is_of_a_loader"]):
        reading.cutter = Cutter(config, part)
        reading.cutter.install()
    return reading


def _may_be_cached() -> bool:
    """Return whether a library reads the file that would store the slice in the user's cache."""
    frame: Any = sys._getframe()
    while frame is not None:
        if any(part in frame.f_code.co_filename for part in _KEEPS_A_CACHE):
            return True
        frame = frame.f_back
    return False


def _count_samples(torch: Any, reading: Reading) -> None:
    def see(batches: Any) -> None:
        sampler = getattr(batches._index_sampler, "sampler", batches._index_sampler)
        if isinstance(sampler, torch.utils.data.SequentialSampler):
            reading.loader_length = len(sampler)

    patching.after(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", see)


def _shorten_loaders(torch: Any, samples: int) -> None:
    sampler = torch.utils.data.SequentialSampler
    indices = sampler.__iter__
    length = sampler.__len__

    def first_indices(self: Any) -> Iterator[int]:
        return itertools.islice(indices(self), samples)

    sampler.__iter__ = first_indices
    sampler.__len__ = lambda self: min(length(self), samples)
