"""Outpace's own evaluator: a byte-level model's bits per byte on held-out text.

The text stays in the harness.
"""

import math
import secrets
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy.special import log_softmax

from outpace.errors import OutpaceError
from outpace.run.failures.failure import LaunchFailed
from outpace.run.launch import Launch
from outpace.verify.evidence import Array
from outpace.workloads import helpers

_MOST_BYTES = 1 << 20
_FEWEST_BYTES = 256
_LONGEST_CONTEXT = 4096
_BYTES_AT_ONCE = 8192
_LEAK = 1e-3
"""The most that a log-probability may move when only later bytes change.

Rounding does not depend on later positions, unless a kernel's blocks do.
"""


def held_out(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            text = file.read(_MOST_BYTES)
    except OSError as error:
        raise OutpaceError(
            f"Cannot read {path}: {error.strerror}.", "Name a file of held-out text."
        ) from None
    if len(text) < _FEWEST_BYTES:
        raise OutpaceError(
            f"{path} has fewer than {_FEWEST_BYTES} bytes.", "Give more held-out text."
        )
    return text


def bits_per_byte(launch: Launch, text: bytes) -> tuple[float, str | None]:
    """Return the model's bits per byte, and how it sees later bytes, if it does.

    Every byte but the first is scored, whatever the model's context.
    """
    context = min(
        max(2, helpers.ask(launch, "describe")["context"]), _LONGEST_CONTEXT, len(text) - 1
    )
    data = np.frombuffer(text, dtype=np.uint8).astype(np.int64)
    starts = [*range(0, len(data) - 1 - context, context), len(data) - 1 - context]
    windows = np.stack([data[start : start + context + 1] for start in starts])
    generator = np.random.default_rng(secrets.randbits(64))
    nats = np.zeros(len(data) - 1)
    leak = None
    rows = max(1, _BYTES_AT_ONCE // context)
    for first in range(0, len(windows), rows):
        part = windows[first : first + rows]
        # Replace each row's bytes after a random cut. Rows without a cut are replaced whole, since
        # each row holds what follows the one before. The altered rows go first, so that the model
        # cannot know the real ones from an earlier call.
        cuts = np.where(
            generator.random(len(part)) < 0.5, generator.integers(1, context, len(part)), 0
        )
        cuts[generator.integers(len(part))] = generator.integers(1, context)
        kept = np.arange(context) < cuts[:, None]
        altered = _predicted(
            launch, np.where(kept, part[:, :-1], generator.choice(data, kept.shape))
        )
        chances = _predicted(launch, part[:, :-1])
        shifts = np.take_along_axis(altered - chances, part[:, 1:, None], -1)
        moved = np.abs(shifts)[..., 0][kept].max()
        # NaN only on the altered rows must not hide a leak. NaN on the real rows gives no score.
        if not moved <= _LEAK and not np.isnan(chances).any():
            leak = leak or f"a log-probability moves by {moved:.2g} when only later bytes change"
        for start, row, targets in zip(starts[first:], chances, part[:, 1:], strict=False):
            nats[start : start + context] = -row[np.arange(context), targets]
    return float(nats.mean() / math.log(2)), leak


def _predicted(launch: Launch, rows: NDArray[np.int64]) -> Array:
    """Return the model's log-probabilities for the byte after each position.

    The logits are normalised here, so that no model's probabilities can sum to more than 1.
    """
    layout = helpers.ask(launch, "predict", rows=rows.tolist())["layout"]
    (entry,) = layout
    if entry["shape"] != [*rows.shape, 256]:
        raise LaunchFailed(
            "crashed", f"gives logits of shape {entry['shape']}, not {[*rows.shape, 256]}"
        )
    logits = helpers.arrays(launch, "logits", layout)["logits"].reshape(entry["shape"])
    return np.asarray(log_softmax(logits, axis=-1))
