"""Returns a trained byte-level model's logits for rows of bytes.

The model never sees the bytes that its logits are scored against.
"""

from __future__ import annotations

import sys
from typing import Any

import torch

from . import arrays, service

_USUAL_CONTEXT = 64


class Predictor:
    def __init__(self, entry: str) -> None:
        self._model = service.load(entry)()
        weights = (
            list(self._model.eval().parameters())
            if isinstance(self._model, torch.nn.Module)
            else []
        )
        self._device = weights[0].device if weights else "cpu"

    def describe(self) -> dict[str, Any]:
        return {"context": int(getattr(self._model, "context", _USUAL_CONTEXT))}

    def predict(self, rows: list[list[int]]) -> dict[str, Any]:
        with torch.no_grad():
            logits = self._model(torch.tensor(rows, device=self._device))
        return {"layout": arrays.write("logits", {"logits": logits})}


if __name__ == "__main__":
    service.serve(Predictor(sys.argv[1]))
