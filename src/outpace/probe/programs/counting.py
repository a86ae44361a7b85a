"""Counts a scored run's updates into a file, with no gate."""

from __future__ import annotations

import os
from typing import Any

FILE = "outpace-updates"


def install(folder: str) -> None:
    from torch.optim.optimizer import register_optimizer_step_post_hook

    if os.environ.get("RANK", "0") != "0":
        return
    first: list[Any] = []

    def count(optimizer: Any, *_: Any) -> None:
        first[:] = first or [optimizer]
        if optimizer is first[0]:
            with open(os.path.join(folder, FILE), "ab") as file:  # one byte an update
                file.write(b".")

    register_optimizer_step_post_hook(count)
