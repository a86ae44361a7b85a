"""Runs a training script, writes the mean seconds of an update to FILE, and ends the script there.

python update_timer.py FILE WARMUP UPDATES (SCRIPT | -m MODULE) [ARGUMENT...]

An update lasts from the end of one optimizer step to the end of the next, so it includes loading
data and whatever else the script does in between. This needs only torch, and nothing of Outpace.
"""

import os
import runpy
import sys
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook


def main() -> None:
    file, warmup, updates = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    ends: list[float] = []

    def after_step(*_: object) -> None:
        ends.append(time.perf_counter())
        if len(ends) == warmup + updates:
            file.write_text(str((ends[-1] - ends[warmup - 1]) / updates))
            os._exit(0)

    register_optimizer_step_post_hook(after_step)
    if sys.argv[4] == "-m":
        sys.argv, sys.path[0] = sys.argv[5:], os.getcwd()
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv, sys.path[0] = sys.argv[4:], str(Path(sys.argv[4]).resolve().parent)
        runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit(f"The script ended after {len(ends)} of {warmup + updates} updates.")


if __name__ == "__main__":
    main()
