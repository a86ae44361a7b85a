"""Runs the GPU tests, then optimises a dense and a mixture-of-experts model.

It works offline, and within ten minutes.

python benchmarks/gpu.py [--rehearse]
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

from optimised import optimise, row

ROOT = Path(__file__).parents[1]
WHOLE_SECONDS, TEST_SECONDS = 570, 210
SIZE = "--width 512 --layers 6 --heads 8 --context 256 --batch-size 4 --grad-accum 8"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rehearse", action="store_true", help="go through it on the CPU, with small models"
    )
    rehearse, end = parser.parse_args().rehearse, time.monotonic() + WHOLE_SECONDS
    has_gpu = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if not rehearse and subprocess.run([sys.executable, "-c", has_gpu]).returncode:
        sys.exit(
            f"The torch of {sys.executable} sees no GPU. "
            "Name another with `make bench-gpu PYTHON=...`."
        )
    tests = [sys.executable, "-m", "pytest", "-q", "tests/test_on_a_gpu.py"]
    failed = subprocess.run(["timeout", str(TEST_SECONDS), *tests], cwd=ROOT).returncode
    models = {"dense": "", "mixture of experts": "--experts 8"}
    for done, (name, more) in enumerate(models.items()):
        seconds = (end - time.monotonic()) / (len(models) - done) - 10
        command = f"{sys.executable} train.py {'' if rehearse else SIZE} {more}"
        result = optimise(ROOT / "examples/gpt", command, seconds, {"HF_HUB_OFFLINE": "1"})
        print(row(name, result), (result.get("machine") or {}).get("device_name", ""), flush=True)
        failed |= result["result"] != "same"
    sys.exit(failed)


if __name__ == "__main__":
    main()
