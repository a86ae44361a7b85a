"""Digests the samples that a model is called with, in a way that batching and padding do not change."""

from __future__ import annotations

import array
import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from . import channel, device, sketch

_INPUT_NAMES = ("input_ids", "pixel_values", "input_values", "input_features", "inputs_embeds")
_LABEL_NAMES = ("labels", "targets", "target", "y")
_IGNORED_LABEL = -100
_MOST_EVALUATIONS = 32
_MOST_ROWS = 4096


def empty() -> dict[str, Any]:
    lists: dict[str, Any] = {"inputs": [], "labels": [], "values": [], "evaluations": [], "saves": []}
    return {"calls": 0, "samples": 0, "tokens": 0, "evaluated": 0, **lists}


def add_evaluation(batch: dict[str, Any], output: Any, inputs: Any, training_mode: bool) -> None:
    batch["evaluated"] += len(inputs)
    results = [tensor for tensor in outputs(output) if tensor.is_floating_point()]
    if results and len(batch["evaluations"]) < _MOST_EVALUATIONS:
        result = min(results, key=lambda tensor: bool(tensor.dim()))  # the loss, if there is one
        packed = channel.pack(sketch.fingerprint(result))
        batch["evaluations"].append({"shape": list(inputs.shape), "output": packed, "training_mode": training_mode})


def outputs(output: Any) -> list[Any]:
    parts = list(output.values()) if isinstance(output, Mapping) else output
    return [part for part in (parts if isinstance(parts, (list, tuple)) else [parts]) if torch.is_tensor(part)]


def find_input(args: Any, kwargs: Any) -> Any:
    """The tensor that holds the samples, or None if the call was given only activations."""
    named = dict(_tensors(args, kwargs))
    tensors = [named[name] for name in _INPUT_NAMES if name in named] + list(named.values())
    return tensors[0] if tensors and tensors[0].grad_fn is None else None


def add(batch: dict[str, Any], inputs: Any, args: Any, kwargs: Any) -> None:
    batch["calls"] += 1
    named = dict(_tensors(args, kwargs))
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
            rows = [row[1:] for row in rows]  # shifted inside the model; packing masks each first one
        batch["labels"] += [_describe([label for label in row if label != _IGNORED_LABEL]) for row in rows]


def _tensors(args: Any, kwargs: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    for name, value in [*enumerate(args), *kwargs.items()]:
        if isinstance(value, torch.Tensor):
            if value.dim() and not value.is_nested:
                yield (f"{depth}.{name}" if depth and isinstance(name, int) else str(name)), value
        elif depth < 2 and isinstance(value, Mapping):
            yield from _tensors((), value, depth + 1)
        elif depth < 2 and isinstance(value, (list, tuple)):
            yield from _tensors(value, {}, depth + 1)


def _rows(tensor: Any, inputs: Any, named: dict[str, Any]) -> list[list[int]]:
    """One list a sample: masked positions are dropped, and packed rows are cut where positions restart."""
    rows: list[list[int]] = tensor.tolist()
    mask, positions = named.get("attention_mask"), named.get("position_ids")
    if mask is not None and mask.shape == inputs.shape:
        return [[v for i, v in enumerate(row) if kept[i]] for row, kept in zip(rows, mask.tolist())]
    if positions is None or positions.shape != inputs.shape:
        return rows
    samples: list[list[int]] = []
    for row, places in zip(rows, positions.tolist()):
        starts = [0] + [i for i, place in enumerate(places) if i and not place]
        samples += [row[start:end] for start, end in zip(starts, [*starts[1:], len(row)])]
    return samples


def _describe(row: list[int]) -> tuple[str, int, int, str, int]:
    """Digest and length, the last value, then digest and length without its run: it may be padding."""
    end = len(row)
    while end and row[end - 1] == row[-1]:
        end -= 1
    return _digest(row), len(row), int(row[-1]) if row else 0, _digest(row[:end]), end


def _digest(row: list[int]) -> str:
    return hashlib.blake2b(array.array("q", row).tobytes(), digest_size=6).hexdigest()
