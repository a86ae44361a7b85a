"""How often `outpace compare` calls identical jobs faster or slower, and finds a planted gain.

Every comparison is appended to RECORD, and the summary counts all that the file holds.

    python benchmarks/calibration.py RECORD.jsonl --quiet 30 --loaded 30 --steps 11 --time 24s
    python benchmarks/calibration.py RECORD.jsonl --planted 10
"""

import argparse
import contextlib
import json
import multiprocessing
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from outpace.verify import timing

# The argument is the number of equal passes in an update. The first gives the gradient, and the
# others are thrown away, so 11 against 10 plants a gain of just under 10% in a job that computes
# the same thing.
JOB = """
import sys, torch
model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 256))
parameters, x = list(model.parameters()), torch.randn(192, 256)
while True:
    model(x).square().mean().backward()
    for _ in range(int(sys.argv[1]) - 1):
        torch.autograd.grad(model.forward(x[:]).square().mean(), parameters)
    for parameter in parameters:
        parameter.data.sub_(parameter.grad, alpha=0.1)
    getattr(torch, "outpace_update", lambda model: None)(model)
    model.zero_grad()
"""
SIMULATIONS = 5000


def burn_in_bursts():
    while multiprocessing.parent_process().is_alive():
        until = time.monotonic() + random.expovariate(1 / 0.5)
        while time.monotonic() < until:
            pass
        time.sleep(random.expovariate(1 / 1.0))


@contextlib.contextmanager
def bursty_neighbour():
    neighbour = multiprocessing.Process(target=burn_in_bursts, daemon=True)
    neighbour.start()
    yield
    neighbour.kill()


def compare(kind, budget, steps):
    commands = [
        f"{sys.executable} job.py {passes}" for passes in (11 if kind == "planted" else 10, 10)
    ]
    words = ["compare", "--baseline", commands[0], "--candidate", commands[1], "--time", budget]
    words += ["--steps", steps] if steps else []
    with (
        tempfile.TemporaryDirectory() as folder,
        bursty_neighbour() if kind == "loaded" else contextlib.nullcontext(),
    ):
        Path(folder, "job.py").write_text(JOB)
        done = subprocess.run(
            [sys.executable, "-m", "outpace", *words, "--json"], cwd=folder, capture_output=True
        )
    found = json.loads(done.stdout)
    pairs = (found.get("measurement") or {}).get("pair_speedups", [])
    return {"kind": kind, "result": found["result"], "speed": found["speed"], "pairs": pairs}


def simulate(noise, generator):
    """Draw pairs from the recorded ones.

    That is done for identical jobs, and for the best-looking of 16 unequal candidates.
    """

    def confirm(truth):
        speedups = []
        while not timing.is_settled(speedups):
            speedups.append(truth * generator.choice(noise))
        return timing.interval(speedups)

    same = [confirm(1.0) for _ in range(SIMULATIONS)]
    covered = 0
    for _ in range(SIMULATIONS):
        truths = np.exp(generator.normal(0, 0.05, 16))
        truth = truths[np.argmax(truths * generator.choice(noise, 16))]
        found = confirm(truth)
        covered += found.low <= truth <= found.high
    called = np.mean([found.speed in ("faster", "slower") for found in same])
    return called, np.mean([found.low <= 1 <= found.high for found in same]), covered / SIMULATIONS


def summarise(runs):
    for kind in ("quiet", "loaded", "planted"):
        found = [run for run in runs if run["kind"] == kind]
        if not found:
            continue
        speeds = {
            speed: sum(run["speed"] == speed for run in found)
            for speed in {run["speed"] for run in found}
        }
        pairs = np.concatenate([run["pairs"] for run in found])
        print(
            f"{kind}: {len(found)} comparisons, "
            f"{sum(run['result'] == 'same' for run in found)} same, {speeds}; "
            f"{len(pairs)} pairs with mean {np.exp(np.log(pairs).mean()):.3f}x "
            f"and deviation {np.log(pairs).std():.1%}"
        )
        if kind != "planted":
            called, covered, after_choosing = simulate(pairs, np.random.default_rng(0))
            print(
                f"  simulated: {called:.1%} called; covered {covered:.1%}, "
                f"{after_choosing:.1%} for the best of 16"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path)
    parser.add_argument("--time", default="1h", help="the budget of each comparison")
    parser.add_argument("--steps", help="updates in each run: few make it quicker and noisier")
    for kind in ("quiet", "loaded", "planted"):
        parser.add_argument(f"--{kind}", type=int, default=0)
    args = parser.parse_args()
    for kind in ["planted"] * args.planted + ["quiet"] * args.quiet + ["loaded"] * args.loaded:
        run = compare(kind, args.time, args.steps)
        with args.record.open("a") as record:
            print(json.dumps(run), file=record)
    summarise([json.loads(line) for line in args.record.read_text().splitlines()])
