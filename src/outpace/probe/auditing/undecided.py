"""Tells training in evaluation mode from evaluation with gradients on.

Only training is followed by a backward pass.
"""

from __future__ import annotations

from typing import Any

from . import batches


class UndecidedCall:
    """A call in evaluation mode with gradients on, recorded both ways until its update ends."""

    def __init__(self, number: int) -> None:
        self.phase = f"undecided {number}"
        self.as_training = batches.empty()
        self.as_evaluation = batches.empty()
        self._trained = False

    def watch(self, output: Any) -> None:
        """Watch for a backward pass through the output, which makes the call count as training."""
        results = [tensor for tensor in batches.outputs(output) if tensor.grad_fn is not None]
        self._trained = not results  # an output that cannot be watched counts as training
        for tensor in results:
            tensor.grad_fn.register_prehook(self._see_gradient)

    def _see_gradient(self, gradients: Any) -> None:
        self._trained = True

    def settle(self, batch: dict[str, Any], phases: dict[str, float]) -> None:
        """Add the call's samples and time to those of its update."""
        for name, value in (self.as_training if self._trained else self.as_evaluation).items():
            batch[name] += value
        phase = "forward" if self._trained else "evaluation"
        phases[phase] = phases.get(phase, 0.0) + phases.pop(self.phase, 0.0)
