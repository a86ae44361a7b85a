"""Optimises the example of each training stack that runs on the CPU.

python benchmarks/stacks.py [NAME...]
"""

import sys
from pathlib import Path

from optimised import LOOPBACK_ONLY, optimise, row

JOBS = {
    "transformers": "python with_transformers.py trainer.yaml",
    "trl": "python with_trl.py --config trainer.yaml",
    "accelerate": "accelerate launch --cpu with_accelerate.py",
    "lightning": "python with_lightning.py fit --config lightning.yaml",
    "hydra": "python with_hydra.py trainer.lr=0.002",
    "deepspeed": (
        "DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 with_deepspeed.py "
        "--deepspeed_config zero.json"
    ),
}

for name in sys.argv[1:] or JOBS:
    folder, flags = Path(__file__).parents[1] / "examples/stacks", ["--trials", "1"]
    print(
        row(name, optimise(folder, JOBS[name], 900, flags=flags, prefix=LOOPBACK_ONLY)), flush=True
    )
