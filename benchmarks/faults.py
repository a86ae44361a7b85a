"""Plants each fault in a small job, and shows what `outpace profile` ranks first."""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

JOB = Path(__file__).parents[1] / "tests/jobs/layers.py"
KINDS = {
    "loader": "loader_stall",
    "gil": "gil",
    "repeat": "repeated",
    "sync": "sync",
    "precision": "precision",
}

with tempfile.TemporaryDirectory() as folder:
    shutil.copy(JOB, folder)
    for fault, kind in {**KINDS, "none": None}.items():
        words = [
            sys.executable,
            "-m",
            "outpace",
            "profile",
            "--json",
            "--",
            sys.executable,
            JOB.name,
            fault,
        ]
        findings = json.loads(
            subprocess.run(words, cwd=folder, capture_output=True, check=True).stdout
        )["findings"]
        first = findings[0] if findings else {"kind": None, "title": "no finding", "ceiling": 1.0}
        verdict = "right" if first["kind"] == kind else "WRONG"
        print(
            f"{fault}: {verdict}: {first['title']}, up to {first['ceiling']:.2f}x, "
            f"of {len(findings)} findings"
        )
