"""Times a reported gain from outside, with no probe and no sandbox.

It sees only the moments at which the job prints its steps. Run it in a job's folder after
`outpace optimize`, with the environment that the job should run in. It uses only the standard
library. The patch must be one of flags and variables, or both sides would see it.

    python stopwatch.py .outpace/runs/1/report.json --line 'step (\\d+)' --first 20 --last 100
"""

import argparse
import json
import math
import os
import re
import signal
import statistics
import subprocess
import time


def seconds_between(command, line, first, last):
    unbuffered = {**os.environ, "PYTHONUNBUFFERED": "1"}
    moments = {}
    with subprocess.Popen(
        command, shell=True, stdout=subprocess.PIPE, env=unbuffered, start_new_session=True
    ) as job:
        for text in job.stdout:
            if found := re.search(line, text.decode()):
                moments[int(found[1])] = time.perf_counter()
            if last in moments:
                os.killpg(job.pid, signal.SIGKILL)
                break
    return moments[last] - moments[first]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=argparse.FileType())
    parser.add_argument("--line", required=True)
    parser.add_argument("--first", type=int, required=True)
    parser.add_argument("--last", type=int, required=True)
    parser.add_argument("--blocks", type=int, default=2, help="of ABBA")
    args = parser.parse_args()
    report = json.load(args.report)
    logs = {"baseline_command": [], "command": []}
    for side in ["baseline_command", "command", "command", "baseline_command"] * args.blocks:
        logs[side].append(math.log(seconds_between(report[side], args.line, args.first, args.last)))
        print(side, f"{math.exp(logs[side][-1]):.2f} s", flush=True)
    outside = math.exp(statistics.mean(logs["baseline_command"]) - statistics.mean(logs["command"]))
    print(
        "outside {:.2f}x; reported {estimate:.2f}x, {low:.2f}x to {high:.2f}x".format(
            outside, **report["speedup"]
        )
    )
