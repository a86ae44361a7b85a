"""Tells the harness, in a launch as a training job, whether the job may only run models."""

from __future__ import annotations

import sys
from typing import Any

import torch

from .. import channel, locations, patching
from .weights import has_weights


class Signs:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._noted: set[str] = set()

    def install(self) -> None:
        patching.after(torch.optim.Optimizer, "__init__", lambda *_, **__: self._note("optimizer"))

    def see_call(self, module: Any) -> None:
        if "model" in self._noted or not has_weights(module):
            return
        # A trainer may evaluate before it makes its optimizer.
        callers = [frame.f_code.co_name for frame in locations.frames(sys._getframe())]
        if not {"train", "fit"}.isdisjoint(callers):
            self._note("optimizer")
        self._note("model")

    def _note(self, what: str) -> None:
        if what not in self._noted:
            self._noted.add(what)
            channel.note(self._config, what)
