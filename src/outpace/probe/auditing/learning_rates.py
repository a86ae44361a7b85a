"""Evaluates the job's schedulers far ahead, without changing them."""

from __future__ import annotations

import copy
import math
import types
import warnings
from typing import Any

import torch

from .. import patching

_STEPS = sorted({round(1.25**power) for power in range(73)})
"""From 1 to about ten million."""
_CONSTANTS = (
    *("milestones", "_milestones", "step_size", "gamma", "eta_min"),
    *("T_0", "T_mult", "factor", "patience", "cooldown", "threshold"),
)


class Schedulers:
    def __init__(self) -> None:
        self._found: dict[int, Any] = {}

    def install(self) -> None:
        module = torch.optim.lr_scheduler
        for name in ("LRScheduler", "SequentialLR", "ReduceLROnPlateau"):
            if hasattr(module, name):
                patching.after(getattr(module, name), "__init__", self._see)

    def _see(self, scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
        self._found[id(scheduler)] = scheduler

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "kind": type(scheduler).__name__,
                "position": getattr(scheduler, "last_epoch", 0),
                "constants": _constants(scheduler),
                "rates": _rates(scheduler),
            }
            for scheduler in self._found.values()
        ]


def _constants(scheduler: Any) -> dict[str, str]:
    values = {name: vars(scheduler)[name] for name in _CONSTANTS if name in vars(scheduler)}
    return {
        name.lstrip("_"): str(sorted(value) if isinstance(value, (dict, list)) else value)
        for name, value in values.items()
    }


def _rates(scheduler: Any) -> list[tuple[int, float]]:
    """Return the highest of the groups' learning rates at each step that the scheduler can give."""
    rates = []
    try:
        trial = copy.copy(scheduler)
        groups = [dict(group) for group in scheduler.optimizer.param_groups]
        trial.optimizer = types.SimpleNamespace(param_groups=groups)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for step in _STEPS:
                trial.last_epoch = step
                rate = max(map(float, getattr(trial, "_get_closed_form_lr", trial.get_lr)()))
                if not math.isfinite(rate):
                    break
                rates.append((step, rate))
    except Exception:  # the job's own formula may refuse a step past its end
        pass
    return rates
