"""How long `status` and `report` take on a journal of 10,000 trials of `evolve`."""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from outpace.diagnose.diagnosis import Diagnosis
from outpace.job.patch import Edit, Patch
from outpace.job.spec import Job
from outpace.journal import tables
from outpace.journal.evolution import BestVersion, Direction, EvolveOptions, Node
from outpace.journal.records import Cost, Offer, Options, Outcome, Setup, Trial
from outpace.journal.store import open_journal
from outpace.verify.evidence import Machine

TRIALS, DEPTH = 10_000, 4


def fill(run):
    machine = Machine(device="cpu", device_name="cpu", ranks=1, threads=1, cores=1, versions={})
    run.put(
        tables.SETUP,
        Setup(
            job=Job(command="t"),
            options=Options(),
            isolation="copy",
            outpace_version="",
            sources={},
        ),
    )
    run.put(tables.DIAGNOSIS, Diagnosis.of_other_work(machine, 1, 0.02, 1, 1, [("A run", "1 s")]))
    run.put(tables.COURSE, EvolveOptions())
    best, speedup = {}, 1.0
    for number in range(1, TRIALS + 1):
        direction, key, name = (number - 1) // DEPTH + 1, str(number), f"change_{number}"
        choice, text = {**best, f"patch:{name}": True}, f"x = {random.random()}\n" * 30
        patch = Patch(
            name=name,
            title=name,
            author="model",
            edits=[Edit(file="t.py", start=0, end=0, text=text)],
        )
        run.put(
            tables.DIRECTIONS,
            Direction(number=direction, key=key, title=name, source="model", start=best),
            str(direction),
        )
        parent = number - 1 if (number - 1) % DEPTH else None
        run.put(
            tables.NODES,
            Node(
                number=number,
                direction=direction,
                parent=parent,
                choice=choice,
                diff=text,
                speedups=[1],
            ),
            key,
        )
        run.put(tables.OFFERS, Offer(patch=patch), name)
        run.put(
            tables.TRIALS,
            Trial(number=number, settings=choice, status="no_gain", speedup=speedup),
            key,
        )
        run.put(tables.COSTS, Cost(purpose="trial", seconds=9), key)
        if number % 250 == 0:
            best, speedup = choice, speedup * 1.02
            run.put(
                tables.MILESTONES,
                BestVersion(
                    number=len(best),
                    node=number,
                    choice=best,
                    speedups=[speedup],
                    shares={direction: 1},
                ),
                key,
            )
    run.put(tables.OUTCOME, Outcome(result="same", command="t"))


with tempfile.TemporaryDirectory() as folder:
    with open_journal(Path(folder), exclusive=True) as journal:
        journal._database.execute("BEGIN")
        fill(journal.start("optimize"))
        journal._database.execute("COMMIT")
    for command in ("status", "report"):
        started = time.monotonic()
        subprocess.run(
            [sys.executable, "-m", "outpace", command],
            cwd=folder,
            check=True,
            stdout=subprocess.DEVNULL,
        )
        print(f"{command}: {time.monotonic() - started:.1f} s")
