"""Digests the samples that a model is called with, regardless of batching and padding."""

from __future__ import annotations

import array
import hashlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import device
from . import sketch

_INPUT_NAMES = ("input_ids", "pixel_values", "input_values", "input_features", "inputs_embeds")
_LABEL_NAMES = ("labels", "targets", "target", "y")
_IGNORED_LABEL = -100
_MOST_ROWS = 4096
_DEEPEST = 2


def empty() -> dict[str, Any]:
    """Return the record of an update's batch, with nothing in it yet."""
    lists: dict[str, Any] = {
        "inputs": [],
        "labels": [],
        "values": [],
        "targets": [],
        "evaluations": [],
        "evaluated_samples": [],
        "saves": [],
    }
    return {"calls": 0, "samples": 0, "tokens": 0, "evaluated": 0, **lists}


def outputs(output: Any) -> list[Any]:
    """Return the tensors at the top level of a module's output."""
    parts = list(output.values()) if isinstance(output, Mapping) else output
    return [
        part
        for part in (parts if isinstance(parts, (list, tuple)) else [parts])
        if torch.is_tensor(part)
    ]


def find_input(args: Any, kwargs: Any) -> Any:
    """Return the tensor that holds the samples, or None if the call got only activations."""
    named = named_tensors(args, kwargs)
    tensors = [named[name] for name in _INPUT_NAMES if name in named] + list(named.values())
    return tensors[0] if tensors and tensors[0].grad_fn is None else None


def add(batch: dict[str, Any], inputs: Any, args: Any, kwargs: Any) -> None:
    """Add the samples and labels of one training call to `batch`."""
    batch["calls"] += 1
    named = named_tensors(args, kwargs)
    inputs = device.local(inputs)
    if inputs.is_floating_point() or inputs.dim() > 2:
        batch["samples"] += len(inputs)
        rows = inputs.reshape(len(inputs) if 0 < len(inputs) <= _MOST_ROWS else 1, -1)
        batch["values"] += sketch.row_fingerprints(rows)
        return
    if inputs.dim() == 1:  # a batch of ids or, if it is very long, one packed sequence
        inputs = inputs[:, None] if len(inputs) <= _MOST_ROWS else inputs[None]
    rows = _rows(inputs, inputs, named)
    batch["samples"] += len(rows)
    batch["tokens"] += sum(len(row) for row in rows)
    batch["inputs"] += [_describe(row) for row in rows]
    labels = next((named[name] for name in (*_LABEL_NAMES, "1") if name in named), None)
    if labels is not None and labels.shape == inputs.shape and labels.dtype == inputs.dtype:
        rows = _rows(labels, inputs, named)
        if "labels" in named and named.get("input_ids") is not None:
            # The model shifts the labels, and packing masks each sample's first one.
            rows = [row[1:] for row in rows]
        batch["labels"] += [
            _describe([label for label in row if label != _IGNORED_LABEL]) for row in rows
        ]


def named_tensors(args: Any, kwargs: Any) -> dict[str, Any]:
    """Return a call's tensors by name. If it has none, convert its other arguments to tensors."""
    named = dict(_tensors(args, kwargs))
    if named:
        return named
    return dict(_tensors(_converted(args), _converted(kwargs)))


def _tensors(args: Any, kwargs: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    for name, value in [*enumerate(args), *kwargs.items()]:
        if isinstance(value, torch.Tensor):
            if value.dim() and not value.is_nested:
                yield (f"{depth}.{name}" if depth and isinstance(name, int) else str(name)), value
        elif depth < _DEEPEST and isinstance(value, Mapping):
            yield from _tensors((), value, depth + 1)
        elif depth < _DEEPEST and isinstance(value, (list, tuple)):
            yield from _tensors(value, {}, depth + 1)


def _converted(value: Any, depth: int = 0) -> Any:
    """Turn NumPy arrays and lists of numbers or texts into tensors, and objects into dicts."""
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray):
        if value.dtype.kind in "iub":
            return torch.from_numpy(value.astype("int64"))
        if value.dtype.kind == "f":
            return torch.from_numpy(value.astype("float32"))
        value = value.tolist()
    if isinstance(value, torch.Tensor):
        return value
    rows = _as_rows(value) if depth else None
    if rows is not None:
        return rows
    if depth > _DEEPEST or isinstance(value, (torch.nn.Module, type)):
        return None
    if isinstance(value, (list, tuple)):
        return [_converted(part, depth + 1) for part in value]
    parts = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    return {name: _converted(part, depth + 1) for name, part in parts.items()}


def _as_rows(value: Any) -> Any:
    """Return a list of samples as a tensor with one zero-padded row each, or else None."""
    if not isinstance(value, (list, tuple)) or not value:
        return None
    rows = []
    for sample in value:
        row = list(sample.encode(errors="replace")) if isinstance(sample, str) else sample
        row = row if isinstance(row, (list, tuple)) else [row]
        if not all(isinstance(number, (int, float)) for number in row):
            return None
        rows.append(row)
    width = max(map(len, rows))
    if not width:
        return None
    return torch.tensor([[*row, *[0] * (width - len(row))] for row in rows], device="cpu")


def _rows(tensor: Any, inputs: Any, named: dict[str, Any]) -> list[list[int]]:
    """Return one list for each sample.

    Masked positions are dropped, and packed rows are cut where their positions restart.
    """
    rows: list[list[int]] = tensor.tolist()
    mask = named.get("attention_mask")
    positions = named.get("position_ids")
    if mask is not None and mask.shape == inputs.shape:
        return [[v for i, v in enumerate(row) if kept[i]] for row, kept in zip(rows, mask.tolist())]
    if positions is None or positions.shape != inputs.shape:
        return rows
    samples: list[list[int]] = []
    for row, row_positions in zip(rows, positions.tolist()):
        starts = [0] + [i for i, position in enumerate(row_positions) if i and not position]
        samples += [row[start:end] for start, end in zip(starts, [*starts[1:], len(row)])]
    return samples


def _describe(row: list[int]) -> tuple[str, int, int, str, int]:
    """Return a row's digest, length and last value, then its trimmed digest and length.

    Trimming removes the final run of the last value, which may be padding.
    """
    end = len(row)
    while end and row[end - 1] == row[-1]:
        end -= 1
    return _digest(row), len(row), int(row[-1]) if row else 0, _digest(row[:end]), end


def _digest(row: list[int]) -> str:
    return hashlib.blake2b(array.array("q", row).tobytes(), digest_size=6).hexdigest()
