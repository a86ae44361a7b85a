"""Runs the examples of the other kinds of work.

python benchmarks/kinds.py [NAME...]
"""

import inspect
import sys
import tempfile
import textwrap
from pathlib import Path

from optimised import optimise, row

SERVER = (
    "transformers serve HuggingFaceTB/SmolLM2-135M-Instruct --dtype float32 "
    "--host 127.0.0.1 --port {port}"
)
TRAIN = "python train.py --seed {seed}"

with tempfile.NamedTemporaryFile("w") as held_out:
    held_out.write(
        inspect.getdoc(textwrap.TextWrapper) + inspect.getdoc(tempfile)
    )  # prose that is not in its training
    held_out.flush()
    bits = [
        "--held-out",
        held_out.name,
        "--predictor",
        "model.py:load",
        "--run-time",
        "12s",
        "--seeds",
        "5",
    ]
    runs = {
        "attention": (
            "optimize",
            "function",
            "attention.py:attend",
            ["--inputs", "attention.py:make", "--trials", "1"],
        ),
        "server": (
            "optimize",
            "serving",
            SERVER,
            ["--requests", "requests.jsonl", "--trials", "1"],
        ),
        "bits": ("evolve", "scored", TRAIN, bits),
        "target": (
            "evolve",
            "scored",
            TRAIN,
            ["--metric", "val_loss", "--target", "2.5", "--seeds", "5"],
        ),
    }
    for name in sys.argv[1:] or runs:
        verb, folder, command, flags = runs[name]
        result = optimise(
            Path(__file__).parents[1] / "examples" / folder, command, 1200, flags=flags, verb=verb
        )
        print(row(name, result), flush=True)
