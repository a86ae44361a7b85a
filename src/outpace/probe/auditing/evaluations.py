"""Records what a job evaluates: each call's output, each sample's, and the results it prints."""

from __future__ import annotations

import contextlib
import hashlib
import sys
from dataclasses import dataclass
from typing import Any

import torch

from .. import channel, device, patching
from . import batches, printed, sketch

_MOST_CALLS = 32
_MOST_CALLS_BY_SAMPLE = 128
_MOST_SAMPLES = 1024
_MOST_CHARACTERS = 20_000


@dataclass
class Call:
    """A call of the model without gradients, or in evaluation mode."""

    module: Any
    inputs: Any
    arguments: list[Any]
    """All of the tensors that it got."""
    random_state: str | None


class Evaluations:
    def __init__(self) -> None:
        self._start_update()

    def _start_update(self) -> None:
        self._samples = 0
        self._trained_on: set[tuple[int, str]] = set()
        self._evaluated: list[tuple[tuple[int, str], int]] = []
        self._previous: Any = None
        self._text: dict[int, str] = {}
        """What the job printed, by the number of samples that it had evaluated."""
        self._follows_a_call = False

    def install(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError):  # None, or a stream that takes no attribute
                patching.after(stream, "write", self._see_text)

    def _see_text(self, text: Any) -> None:
        if self._follows_a_call and isinstance(text, str) and "\r" not in text:  # a progress bar
            so_far = self._text.get(self._samples, "")
            self._text[self._samples] = (so_far + text)[-_MOST_CHARACTERS:]

    def see_training(self, module: Any, inputs: Any) -> None:
        self._follows_a_call = False
        if _is_plain(inputs):
            self._trained_on.add((id(module), _packed(inputs)))

    def add(self, batch: dict[str, Any], call: Call, output: Any, random_state: str | None) -> None:
        """Add a call to `batch`. `random_state` is the state after it."""
        count = len(call.inputs)
        batch["evaluated"] += count
        self._samples += count
        self._follows_a_call = True
        results = [tensor for tensor in batches.outputs(output) if tensor.is_floating_point()]
        if not results or len(self._evaluated) >= _MOST_CALLS_BY_SAMPLE:
            return
        inputs = _packed(call.inputs) if _is_plain(call.inputs) else ""
        self._evaluated.append(((id(call.module), inputs), count))
        draws = random_state != call.random_state
        if len(batch["evaluations"]) < _MOST_CALLS:
            result = min(results, key=lambda tensor: bool(tensor.dim()))  # the loss, if any
            batch["evaluations"].append(
                {
                    "shape": list(call.inputs.shape),
                    "output": _packed(result),
                    "training_mode": call.module.training,
                    "inputs": inputs,
                    "generated": self._continues_the_previous(call.inputs),
                    "draws": draws,
                }
            )
        if not draws and len(batch["evaluated_samples"]) < _MOST_SAMPLES:
            batch["evaluated_samples"] += _by_sample(call, results)

    def _continues_the_previous(self, inputs: Any) -> bool:
        """Return whether the tokens are those of the previous call and one more."""
        previous = self._previous
        is_tokens = _is_plain(inputs) and inputs.dim() == 2 and not inputs.is_floating_point()
        self._previous = device.local(inputs).cpu().clone() if is_tokens else None
        if previous is None or self._previous is None or len(previous) != len(self._previous):
            return False
        kept = self._previous[:, :-1]
        return not kept.numel() or torch.equal(kept, previous[:, -kept.shape[1] :].to(kept.dtype))

    def end_update(self, batch: dict[str, Any]) -> None:
        if batch["evaluated"]:
            repeats = sum(count for key, count in self._evaluated if key in self._trained_on)
            batch["evaluated_again"] = repeats
            batch["results"] = [
                {"after_samples": samples, "name": name, "text": text}
                for samples, said in self._text.items()
                for name, text in printed.results(said).items()
            ]
        self._start_update()


def _is_plain(tensor: Any) -> bool:
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_dense and not tensor.is_complex() and bool(tensor.numel())


def _packed(tensor: Any) -> str:
    return channel.pack(sketch.fingerprint(tensor))


def _by_sample(call: Call, results: list[Any]) -> list[tuple[Any, ...]]:
    """Return for each sample a digest of its inputs, then the fingerprint of its output."""
    count = len(call.inputs)

    def with_a_row_each(tensors: list[Any]) -> list[Any]:
        plain = (device.local(tensor) for tensor in tensors if tensor.dim() and _is_plain(tensor))
        return [t.reshape(count, -1)[:_MOST_SAMPLES] for t in plain if len(t) == count]

    inputs = with_a_row_each(call.arguments)
    outputs = with_a_row_each(results)[:1]
    if not inputs or not outputs:
        return []
    widths = [rows.shape[1] for rows in (*inputs, *outputs)]
    found = []
    for output, *parts in zip(*map(sketch.row_fingerprints, (*outputs, *inputs))):
        # The last digits depend on how many rows were multiplied at once.
        text = f"{widths} {[f'{value:.9g}' for part in parts for value in part]}"
        found.append((hashlib.blake2b(text.encode(), digest_size=6).hexdigest(), *output))
    return found
