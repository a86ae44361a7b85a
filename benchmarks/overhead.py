"""What the probe costs: time in a timed run, and memory and evidence in an audit.

It also measures how quick `--help` is.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from outpace.job.command import Command
from outpace.job.variant import Variant
from outpace.run.failures.failure import LaunchFailed
from outpace.run.launch import Launch, Limits
from outpace.run.mode import Mode
from outpace.run.places.local import LocalPlace
from outpace.run.workspace import open_workspace
from outpace.workloads.training import audits
from outpace.workloads.training.pairs import Pairing
from outpace.workloads.training.plan import Plan

# torch calls global step hooks before an optimizer's own pre-hook and after its own post-hook, so
# the job can time the probe's hooks within the same updates.
JOB = """
import sys, time, torch
width, layers, updates = map(int, sys.argv[1:])
layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
model = torch.nn.Sequential(torch.nn.Embedding(256, width), \
torch.nn.TransformerEncoder(layer, layers))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
marks, in_hooks, whole = [], [], []
optimizer.register_step_pre_hook(lambda *_: marks.append(time.perf_counter()))
optimizer.register_step_post_hook(lambda *_: marks.append(time.perf_counter()))
for _ in range(updates):
    started = time.perf_counter()
    model(torch.randint(256, (20, 64) if width == 128 else (1, 16))).square().mean().backward()
    before = time.perf_counter()
    optimizer.step()
    in_hooks.append(marks[-2] - before + time.perf_counter() - marks[-1])
    optimizer.zero_grad()
    whole.append(time.perf_counter() - started)
print(sum(in_hooks[3:]) / (updates - 3), sum(whole[3:]) / (updates - 3))
"""
LIMITS = Limits(silence_seconds=3600)


def job(width, layers, updates=10**6):
    return Variant(Command(words=(sys.executable, "job.py", str(width), str(layers), str(updates))))


def plan(updates):
    return Plan(warmup=3, window=updates - 3, turn=1)


def time_in_timed_runs(place):
    with Launch(place, job(128, 10, 40), Mode(), LIMITS) as launch:
        launch.advance(1)
        try:
            launch.advance(41)
        except LaunchFailed as end:
            hooks, update = map(float, end.output.splitlines()[-1].split())
    turns = Pairing(place, LIMITS, plan(30)).alone(job(128, 10)).turns
    gate = statistics.mean(turn.seconds - turn.inside_seconds for turn in turns)
    print(
        f"timed run: hooks {hooks * 1e3:.2f} ms and a gate {gate * 1e3:.2f} ms, "
        f"in {update * 1e3:.0f} ms"
    )
    print(f"  together {(hooks + gate) / update:.2%} of an update")


def memory_in_audits(place, name, variant, updates):
    timed = Pairing(place, LIMITS, plan(updates).model_copy(update={"turn": updates})).alone(
        variant
    )
    audit = audits.audit(place, variant, LIMITS, Mode(audit=True), plan(updates), profile=False)
    evidence = len(audit.model_dump_json())
    print(
        f"audit of {name}, {updates} updates: peak {audit.peak_bytes / 2**20:.0f} MiB, "
        f"{audit.peak_bytes / timed.peak_bytes - 1:+.1%} over a timed run; "
        f"evidence {evidence / 2**20:.1f} MiB"
    )


def time_of_help():
    def once():
        started = time.perf_counter()
        subprocess.run(
            [Path(sys.executable).with_name("outpace"), "--help"], check=True, capture_output=True
        )
        return time.perf_counter() - started

    print(f"outpace --help: median {statistics.median(once() for _ in range(15)):.3f} s of 15")


if __name__ == "__main__":
    time_of_help()
    with (
        tempfile.TemporaryDirectory() as folder,
        open_workspace(Path(folder).resolve()) as workspace,
    ):
        Path(folder, "job.py").write_text(JOB)
        workspace.choose_isolation("auto", lambda _: False)
        time_in_timed_runs(LocalPlace(workspace))
        if "--memory" in sys.argv:
            for updates in (11, 110):
                memory_in_audits(LocalPlace(workspace), "101M parameters", job(1024, 8), updates)
            for updates in (203, 2030):
                memory_in_audits(LocalPlace(workspace), "0.1M parameters", job(64, 2), updates)
