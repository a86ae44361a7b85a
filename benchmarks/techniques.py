"""Judges each technique against its fair control, with `outpace compare`.

python benchmarks/techniques.py [NAME...]
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from optimised import LOOPBACK_ONLY

RANKS, SEEDS = "torchrun --nproc-per-node 2", ["--metric", "score", "--seeds", "5"]
# The command, the control's words, the technique's, and how they are compared.
COMPARISONS = {
    "headwise": (f"{RANKS} long_context.py --heads-at-once", "16", "2", ["--steps", "8"]),
    "8bit": (f"{RANKS} compressed.py --gradient-compression", "none", "8bit", SEEDS),
    "1bit": (f"{RANKS} compressed.py --gradient-compression", "none", "1bit", SEEDS),
    "stair": ("python ordered.py --data-order", "random", "stair", SEEDS),
    "saw": ("python ordered.py --data-order", "random", "saw", SEEDS),
    "volume_fixed": ("python oscillating.py --data-volume", "fixed", "oscillating", SEEDS),
    "volume_all": ("python oscillating.py --data-volume", "all", "oscillating", SEEDS),
    "stopping_none": ("python ppo.py --rollout-stopping", "none", "regret", SEEDS),
    "stopping_random": ("python ppo.py --rollout-stopping", "random", "regret", SEEDS),
    "nested": ("python suite.py", "", "--nested-suite", [*SEEDS, "--objective", "time"]),
    "looped": ("python diffusion.py --diffusion-loops", "1", "4", SEEDS),
}


def described(result):
    said = [result["result"], result.get("error", {}).get("cause")]
    if score := result.get("score"):
        said.append(
            "{baseline:.3f} to {candidate:.3f}, a gain of {low:+.3f} to {high:+.3f}".format(**score)
        )
    if speedup := result["speedup"]:
        before, after = (peak >> 20 for peak in result["measurement"]["peak_bytes"])
        said += [
            "{estimate:.2f}x ({low:.2f} to {high:.2f})".format(**speedup),
            f"peak {before} to {after} MiB",
        ]
    return "; ".join(filter(None, said))


for name in sys.argv[1:] or COMPARISONS:
    command, control, technique, flags = COMPARISONS[name]
    sides = [
        f"{command} {words}" + " --seed {seed}" * ("--metric" in flags)
        for words in (control, technique)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder = shutil.copytree(
            Path(__file__).parents[1] / "examples/techniques", Path(scratch, "job")
        )
        words = [
            *LOOPBACK_ONLY,
            "outpace",
            "compare",
            "--baseline",
            sides[0],
            "--candidate",
            sides[1],
            "--json",
        ]
        done = subprocess.run([*words, "--time", "8m", *flags], cwd=folder, stdout=subprocess.PIPE)
    print(f"| {name} | {described(json.loads(done.stdout))} |", flush=True)
