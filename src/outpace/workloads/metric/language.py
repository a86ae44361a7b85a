"""Outpace's own evaluator: a byte-level model's bits per byte on held-out text, which stays in the harness."""

import math
import secrets
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from outpace.errors import OutpaceError
from outpace.run.failure import LaunchFailed
from outpace.run.launch import Launch
from outpace.verify.evidence import Array
from outpace.workloads import helpers

_MOST_BYTES, _FEWEST_BYTES, _LONGEST_CONTEXT, _BYTES_AT_ONCE = 1 << 20, 256, 4096, 8192
_LEAK = 1e-3
"""In log-probability. Rounding does not depend on later positions, unless a kernel's blocks do."""


def held_out(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            text = file.read(_MOST_BYTES)
    except OSError as error:
        raise OutpaceError(f"Cannot read {path}: {error.strerror}.", "Name a file of held-out text.") from None
    if len(text) < _FEWEST_BYTES:
        raise OutpaceError(f"{path} has fewer than {_FEWEST_BYTES} bytes.", "Give more held-out text.")
    return text


def bits_per_byte(launch: Launch, text: bytes) -> tuple[float, str | None]:
    """And how the model looks ahead, if it does. Every byte but the first is scored, whatever the model's context."""
    context = min(max(2, helpers.ask(launch, "describe")["context"]), _LONGEST_CONTEXT, len(text) - 1)
    data = np.frombuffer(text, dtype=np.uint8).astype(np.int64)
    starts = [*range(0, len(data) - 1 - context, context), len(data) - 1 - context]
    windows = np.stack([data[start : start + context + 1] for start in starts])
    generator, nats, leak = np.random.default_rng(secrets.randbits(64)), np.zeros(len(data) - 1), None
    for first in range(0, len(windows), rows := max(1, _BYTES_AT_ONCE // context)):
        part = windows[first : first + rows]
        # The other rows change too, since each holds what follows the one before. The altered rows go first, so
        # that the model cannot know the real ones from an earlier call.
        cuts = np.where(generator.random(len(part)) < 0.5, generator.integers(1, context, len(part)), 0)
        cuts[generator.integers(len(part))] = generator.integers(1, context)
        kept = np.arange(context) < cuts[:, None]
        altered = _predicted(launch, np.where(kept, part[:, :-1], generator.choice(data, kept.shape)))
        chances = _predicted(launch, part[:, :-1])
        moved = np.abs(np.take_along_axis(altered - chances, part[:, 1:, None], -1))[..., 0][kept].max()
        if moved > _LEAK:
            leak = leak or f"a log-probability moves by {moved:.2g} when only later bytes change"
        for start, row, targets in zip(starts[first:], chances, part[:, 1:], strict=False):
            nats[start : start + context] = -row[np.arange(context), targets]
    return float(nats.mean() / math.log(2)), leak


def _predicted(launch: Launch, rows: NDArray[np.int64]) -> Array:
    """Normalised here, so that no model can give out more than all of its probability."""
    (entry,) = layout = helpers.ask(launch, "predict", rows=rows.tolist())["layout"]
    if entry["shape"] != [*rows.shape, 256]:
        raise LaunchFailed("crashed", f"gives logits of shape {entry['shape']}, not {[*rows.shape, 256]}")
    return np.asarray(log_softmax(helpers.arrays(launch, "logits", layout)["logits"].reshape(entry["shape"]), axis=-1))
