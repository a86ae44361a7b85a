"""Tunes a real llama-server under limits on p99, beside a grid search in equal time.

python benchmarks/serving.py LLAMA_SERVER MODEL.gguf [--limits ttft_p99=2s ...] [--time 480]

The grid has the settings and values that `optimize` is offered, in a shuffled order, and the time
that `optimize` took. It spends all of it on trials, checks no answers, and keeps the fastest point
that held the limit. The baseline and both winners then run afresh, in turns, outside Outpace.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import random
import shlex
import socket
import subprocess
import tempfile
import time
from pathlib import Path

from optimised import optimise

from outpace.job import server_settings, variant
from outpace.job.command import Command
from outpace.job.facts import Description, Facts
from outpace.job.kinds import Serving
from outpace.job.layout import Layout
from outpace.job.spec import Job
from outpace.units import parse_seconds
from outpace.verify import goals, limits, timing
from outpace.verify.loads import Load, are_streamed
from outpace.verify.replies import Answer
from outpace.workloads.serving import client, requests, traffic

OPENINGS = (
    "{} is famous for",
    "{} lies in",
    "The weather in {} is",
    "People in {} speak",
    "To reach {}, take",
)
PLACES = (
    "Paris Tokyo Cairo Lima Oslo Delhi Rome Berlin Sydney Toronto Madrid Vienna Dublin Athens "
    "Seoul Lisbon Prague Boston Chicago London Moscow Beijing Mumbai Istanbul Venice Geneva Miami "
    "Nairobi"
)


def write_requests(path, tokens):
    """Write 140 short completions, as a text box that suggests the next words would send."""
    prompts = [opening.format(place) for opening in OPENINGS for place in PLACES.split()]
    random.Random(0).shuffle(prompts)
    lines = [json.dumps({"prompt": prompt, "max_tokens": tokens}) for prompt in prompts]
    path.write_text("\n".join(lines) + "\n")


@contextlib.contextmanager
def running(command):
    """Start the server, and yield its port once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    words = shlex.split(command.replace("{port}", str(port)))
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not is_ready(port):
                if server.poll() is not None:
                    raise RuntimeError(f"{command} ended with status {server.returncode}")
                time.sleep(0.05)
            yield port
        finally:
            server.kill()


def is_ready(port):
    try:
        return client.get(port, "/health").get("status") == "ok"
    except (OSError, http.client.HTTPException):
        return False


def load(command, bodies, users):
    """Return a fresh server's answers, after a warm-up on other prompts."""
    with running(command) as port:

        def send(sent):
            return traffic.send(
                lambda index, due: client.complete(port, sent[index], started=due), len(sent), users
            )

        send([{"prompt": f"{number}:", "max_tokens": 2} for number in range(users)])
        started = time.perf_counter()
        answers = [Answer(request=index, **fields) for index, fields in send(bodies).items()]
        seconds = time.perf_counter() - started
    return Load(answers=answers, seconds=seconds, streams=are_streamed(answers))


def grid(folder, baseline, wanted):
    """Return the command of every combination of the offered values, with the baseline first."""
    command = Command.from_text(baseline)
    usage = subprocess.run([command.words[0], "--help"], capture_output=True, text=True).stdout
    offered = server_settings.settings(
        Facts(Layout.of(folder, command), Description()), usage, wanted
    )
    settings = {name: each for name, each in offered.items() if each.level == "rounding"}
    job = Job(command=baseline, settings=settings)
    choices = [
        {name: value for name, value in zip(settings, values, strict=True) if value is not None}
        for values in itertools.product(*([None, *each.values] for each in settings.values()))
    ]
    first, *others = (variant.build(folder, job, choice).command.text() for choice in choices)
    random.Random(0).shuffle(others)
    return [first, *others]


def search_the_grid(commands, bodies, wanted, seconds):
    """Return the figures of each command that was measured within the time."""
    deadline = time.monotonic() + seconds
    found = {}
    reference = None
    for command in itertools.takewhile(lambda _: time.monotonic() < deadline, commands):
        try:
            result = load(command, bodies, wanted.concurrency)
        except (RuntimeError, traffic.RequestFailed) as error:
            print("grid:", command.partition("{port}")[2], error, flush=True)
            continue
        if time.monotonic() > deadline:
            break
        reference = reference or result
        found[command] = {
            goal: result.figure(goal, reference) for goal in ("throughput", *wanted.limits)
        }
        print("grid:", command.partition("{port}")[2], found[command], flush=True)
    return found


def winner_of(found, wanted):
    """Return the fastest command that held the limits, or else the one that came nearest."""

    def standing(command):
        figures = found[command]
        use = max(goals.use(goal, figures[goal], limit) for goal, limit in wanted.limits.items())
        return max(use, 1), -figures["throughput"]

    return min(found, key=standing)


def print_fresh_runs(commands, bodies, wanted, runs):
    loads = {command: [] for command in commands.values()}
    for turn in range(runs):
        order = list(loads)
        shift = turn % len(order)
        for command in order[shift:] + order[:shift]:
            loads[command].append(load(command, bodies, wanted.concurrency))
    reference = loads[commands["baseline"]][0]

    def speedup(name, other):
        pairs = zip(loads[commands[other]], loads[commands[name]], strict=True)
        ratios = [
            a.cost("throughput", reference) / b.cost("throughput", reference) for a, b in pairs
        ]
        found = timing.interval(ratios, runs)
        return f"{found.estimate:.2f}x ({found.low:.2f} to {found.high:.2f})"

    for name, command in commands.items():
        cells = [name, command.partition("{port}")[2].strip(" '"), speedup(name, "baseline")]
        for goal in ("throughput", *wanted.limits):
            figure = limits.measured(goal, loads[command], reference, runs)
            cells.append(figure.described(goal))
            if goal in wanted.limits:
                cells.append(
                    "holds" if figure.holds(goal, wanted.limits[goal]) else "does not hold"
                )
        print("|", " | ".join(cells), "|")
    print("optimize against the grid:", speedup("optimize", "grid"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", type=Path)
    parser.add_argument("model", type=Path)
    parser.add_argument("--limits", nargs="+", default=["ttft_p99=2s", "tpot_p99=0.5s"])
    parser.add_argument("--users", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=4)
    parser.add_argument("--time", type=float, default=480, help="seconds for optimize")
    parser.add_argument("--runs", type=int, default=4, help="fresh runs of each winner")
    parser.add_argument("--json", type=Path, help="where to keep the output of optimize")
    args = parser.parse_args()
    seconds = {
        goal: parse_seconds(text) for goal, text in (each.split("=") for each in args.limits)
    }
    wanted = Serving(requests="requests.jsonl", concurrency=args.users, limits=seconds)
    baseline = (
        shlex.join([str(args.server.resolve()), "-m", str(args.model.resolve())]) + " --port {port}"
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_requests(folder / wanted.requests, args.tokens)
        bodies = requests.read(folder / wanted.requests)
        flags = ["--requests", wanted.requests, "--concurrency", str(args.users)]
        flags += [word for limit in args.limits for word in ("--limit", limit)]
        result = optimise(folder, baseline, args.time, flags=flags)
        if "error" in result:
            raise SystemExit(result["error"]["cause"])
        if args.json:
            args.json.write_text(json.dumps(result))
        print(*result["summary"], sep="\n")
        print(f"optimize: {len(result['trials'])} trials in {result['seconds']:.0f} s", flush=True)
        commands = grid(folder, baseline, wanted)
    found = search_the_grid(commands, bodies, wanted, result["seconds"])
    print(f"grid: {len(found)} of {len(commands)} points", flush=True)
    winners = {
        "baseline": commands[0],
        "optimize": result["command"],
        "grid": winner_of(found, wanted),
    }
    print_fresh_runs(winners, bodies, wanted, args.runs)


if __name__ == "__main__":
    main()
