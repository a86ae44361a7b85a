"""Measures how much of a batch is padding, and how many of its labels the loss ignores."""

from __future__ import annotations

import linecache
import re
import weakref
from collections import defaultdict
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from .. import locations

_SHORTEST_ROW = 8
_NO_REDUCTION = 0
_PADS = re.compile(
    r"padding\s*=\s*.max_length|pad_to_max|pad_sequences?\("
    r"|(?<![\w\])])\[[\w.]*(pad\w*|0)\]\s*\*",
    re.IGNORECASE,
)


class Tokens:
    def __init__(self, where: locations.Locations) -> None:
        self._where = where
        self._table = 0
        self._padding: dict[str, Any] = {}
        self._ignored: dict[str, Any] = {}
        self._by_width: dict[int, dict[str, bool]] = defaultdict(dict)
        """The lines that make a tensor of each width, and whether a matrix product does."""
        self._latest_linear: tuple[Any, Callable[[], Any]] = None, lambda: None
        self._output_layer = ""

    def see_output(self, module: Any, output: Any, outermost: bool) -> None:
        """Note the path of the linear layer whose very output the outermost module returns."""
        layer, its_output = self._latest_linear
        if outermost:
            paths = (path for path, inner in module.named_modules() if inner is layer)
            self._output_layer = next(paths, "") if output is its_output() else ""
        elif type(module) is torch.nn.Linear:
            self._latest_linear = module, weakref.ref(output)

    def see(self, name: str, args: Any, outputs: list[Any], frame: FrameType) -> None:
        for output in outputs:
            if output.dim() > 1:
                lines = self._by_width[output.shape[-1]]
                location = self._where.nearest(frame)
                lines[location] = lines.pop(location, False) or name.endswith("mm")
        # The largest table is that of the tokens, and not of their positions or types.
        if name == "embedding" and args[1].dim() == 2 and len(args[0]) >= self._table:
            if len(args[0]) > self._table:
                self._table = len(args[0])
                self._padding = {"positions": 0, "padded": 0, "in_empty_columns": 0}
            self._see_ids(args[1], frame)
        elif name == "nll_loss_forward" and args[0].dim() == 2:
            found = self._ignored or {"positions": 0, "ignored": 0}
            self._ignored = {
                "location": self._where.nearest(frame),
                "loss_location": self._where.nearest(frame),
                "output_layer": self._output_layer if args[3] != _NO_REDUCTION else "",
                "classes": args[0].shape[1],
                "positions": found["positions"] + args[1].numel(),
                "ignored": found["ignored"] + int((args[1] == args[4]).sum()),
            }

    def _see_ids(self, ids: Any, frame: FrameType) -> None:
        """Count the run of the commonest last token at the end of each row."""
        if ids.shape[1] < _SHORTEST_ROW:
            return
        pad = ids[:, -1].cpu().mode().values.item()
        runs = _last_run(ids, pad).sum(1)
        runs = runs * (runs > 1)  # a single one may end the text
        self._padding["token"] = pad
        self._padding["positions"] += ids.numel()
        self._padding["padded"] += int(runs.sum())
        self._padding["in_empty_columns"] += int(runs.min()) * len(ids)
        self._padding["location"] = self._line_that_pads(frame) or self._where.nearest_own(frame)

    def see_table_gradient(self, gradient: Any, ids: Any, table: int) -> None:
        """Note whether the loss depends on what the padding's positions hold."""
        if table == self._table and "token" in self._padding and ids.dim() == 2:
            is_unused = not gradient[_last_run(ids, self._padding["token"])].any()
            self._padding["is_unused"] = self._padding.get("is_unused", True) and is_unused

    def _line_that_pads(self, frame: FrameType) -> str | None:
        paths = (
            outer.f_code.co_filename for outer in locations.frames(frame) if self._where.at(outer)
        )
        for path in dict.fromkeys(path for path in paths if not locations.in_a_library(path)):
            function = "<module>"
            for number, line in enumerate(linecache.getlines(path), 1):
                if header := re.match(r"\s*def (\w+)|[a-z]", line):
                    function = header[1] or "<module>"
                if _PADS.search(line.partition("#")[0]):
                    return self._where.written(path, number, function)
        return None

    def report(self) -> dict[str, Any]:
        lines = self._by_width[self._ignored.get("classes", 0)]
        logits = {**self._ignored, "lines": sorted(lines)}
        if products := [location for location, is_product in lines.items() if is_product]:
            logits["location"] = products[-1]  # the output layer
        return {
            "padding": self._padding if self._padding.get("padded") else None,
            "logits": logits if self._ignored.get("ignored") else None,
        }


def _last_run(ids: Any, token: int) -> Any:
    """Return a mask of the run of this token that ends each row."""
    return (ids == token).flip(1).int().cumprod(1).flip(1).bool()
