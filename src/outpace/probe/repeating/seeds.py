"""Seeds each random generator as it is imported.

The job's own seeds and restored states come later, and override these.
"""

from __future__ import annotations

import os
import random
from typing import Any

from .. import imports


def install() -> None:
    seed = int(os.environ.get("OUTPACE_SEED", 1234)) + _rank()  # a scored run has one of its own
    random.seed(seed)
    imports.after("numpy.random", lambda module: _seed_numpy(module, seed))
    imports.after("torch", lambda torch: torch.manual_seed(seed))
    imports.after("multiprocessing.queues", _order_producers)


def _order_producers(module: Any) -> None:
    from . import producers

    producers.install()


def _rank() -> int:
    for name in ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "LOCAL_RANK"):
        if os.environ.get(name, "").isdigit():
            return int(os.environ[name])
    return 0


def _seed_numpy(module: Any, seed: int) -> None:
    module.seed(seed)
    # `default_rng()` takes its entropy from here when it is given no seed.
    entropy = random.Random(seed)
    module.bit_generator.randbits = entropy.getrandbits
    os.register_at_fork(after_in_child=entropy.seed)  # or loader workers would all draw alike
