"""Processes that fill one queue give the same order in every run, and never hang for it."""

import json
import subprocess
import sys

import pytest

START = """
import json, multiprocessing as mp, queue as queues, time
from outpace.probe.repeating import seeds
seeds.install()

def produce(queue, name, items, seconds=0.0, padding=0):
    for item in range(items):
        time.sleep(seconds)
        queue.put((name, item, bytes(padding)))

def started(target, *args):
    process = mp.Process(target=target, args=args, daemon=True)
    process.start()
    return process

def show(queue, items):
    print(json.dumps([queue.get()[:2] for _ in range(items)]))
"""


def received(script):
    done = subprocess.run(
        [sys.executable, "-c", START + script], capture_output=True, text=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, "")
    return [tuple(item) for item in json.loads(done.stdout)]


@pytest.mark.parametrize(("size", "padding"), [(0, 0), (2, 0), (6, 200_000)])
def test_producers_of_unequal_speed_take_turns(size, padding):
    script = f"""
queue = mp.Queue({size})
from outpace.probe.repeating import producers
producers._POLLS_FOR_MORE_PRODUCERS = 200  # a busy machine may pause between two starts
for name, seconds in enumerate([0.02, 0.0, 0.01]):
    started(produce, queue, name, 100, seconds, {padding})
show(queue, 30)
"""
    assert received(script) == [(name, item) for item in range(10) for name in range(3)]


UNORDERLY = {
    "joined before the first get": """
queue = mp.Queue()
for process in [started(produce, queue, 0, 1), started(produce, queue, 1, 5)]:
    process.join()
""",
    "one never puts": """
queue = mp.Queue()
started(lambda queue: time.sleep(600), queue), \
started(produce, queue, 0, 1), started(produce, queue, 1, 5)
""",
    "one starts late": """
queue = mp.Queue()
started(produce, queue, 0, 1).join()
started(produce, queue, 1, 5)
""",
    "puts that do not wait": """
def until_full(queue):
    try:
        for item in range(9):
            queue.put_nowait((1, item))
    except queues.Full:
        time.sleep(600)
queue = mp.Queue(6)
started(produce, queue, 0, 1)
while queue.empty():
    time.sleep(0.01)
started(until_full, queue)
""",
}


@pytest.mark.parametrize("script", UNORDERLY.values(), ids=UNORDERLY)
def test_producers_that_cannot_take_turns_still_deliver_everything(script):
    assert sorted(received(script + "show(queue, 6)")) == [
        (0, 0),
        *((1, item) for item in range(5)),
    ]
