"""Runs `outpace optimize` on a copy of a job's folder, with no experience."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LOOPBACK_ONLY = ["bwrap", "--dev-bind", "/", "/", "--unshare-net"]
"""torchrun's store listens on every interface."""


def optimise(folder, command, seconds, variables=None, flags=(), prefix=(), verb="optimize"):
    with tempfile.TemporaryDirectory() as scratch:
        copy = shutil.copytree(
            folder, Path(scratch, "job"), ignore=shutil.ignore_patterns(".outpace")
        )
        words = [
            *prefix,
            sys.executable,
            "-m",
            "outpace",
            verb,
            "--json",
            "--time",
            f"{seconds:.0f}s",
            *flags,
        ]
        environment = {**os.environ, **(variables or {}), "OUTPACE_HOME": scratch}
        started = time.monotonic()
        done = subprocess.run(
            [*words, "--", command], cwd=copy, env=environment, stdout=subprocess.PIPE
        )
        return {**json.loads(done.stdout), "seconds": time.monotonic() - started}


def row(name, result):
    found = result["speedup"]
    gain = (
        f"{found['estimate']:.2f}x ({found['low']:.2f} to {found['high']:.2f})"
        if found
        else "no gain"
    )
    if score := result.get("score"):
        gain = (
            f"{score['baseline']:.3f} to {score['candidate']:.3f} "
            f"(a gain of {score['low']:.3f} to {score['high']:.3f})"
        )
    changes = ", ".join(change["name"] for change in result["changes"])
    said = result["error"]["cause"] if "error" in result else gain
    return (
        f"| {name} | {said} | {changes} | "
        f"{len(result.get('trials', []))} | {result['seconds']:.0f} s |"
    )
