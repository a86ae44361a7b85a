"""What goes wrong around a run: kills, full disks, unruly jobs and huge projects."""

import contextlib
import json
import os
import random
import shutil
import sqlite3
import subprocess
import zlib

import psutil
import pytest
from conftest import wait_for

pytestmark = pytest.mark.slow
SPEC = """command: python tiny.py --config conf.json --steps 7
settings:
  delay: {file: conf.json, key: delay, current: 0.15, values: [0.01, 0.1]}
  mode: {flag: --mode, values: [crash]}
"""


def searchable(project):
    project.add("tiny.py")
    project.write("conf.json", '{"delay": 0.15}')
    project.write("outpace.yaml", SPEC)


def finished_trials(project):
    """Read without Outpace, and with every record unpacked."""
    path = project.folder / ".outpace/journal.sqlite"
    with contextlib.closing(sqlite3.connect(path if path.exists() else ":memory:")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        if database.execute("PRAGMA user_version").fetchone() == (0,):
            return []
        rows = database.execute("SELECT name, body FROM records ORDER BY position").fetchall()
    records = [(name, json.loads(zlib.decompress(body))) for name, body in rows]
    return [
        (record["number"], record["settings"], record["seconds"])
        for name, record in records
        if name == "trial"
    ]


def test_twenty_kills_lose_no_trial_and_leave_nothing_behind(project, tmp_path):
    searchable(project)
    scratch, generator, known = tmp_path / "scratch", random.Random(9), []
    scratch.mkdir()
    project.environment["TMPDIR"] = str(scratch)
    for _ in range(20):
        isolation = generator.choice(
            ["auto", "copy"]
        )  # bubblewrap alone would clean up without the guardian
        harness = project.start("outpace", "optimize", "--resume", "--isolation", isolation)
        # Counted in steps of the run, so that a machine of any speed gets ahead.
        for _ in range(generator.choice([0, 2, 4, 4])):
            harness.stderr.readline()
        with contextlib.suppress(subprocess.TimeoutExpired):
            assert harness.wait(generator.uniform(0.3, 5)) == 0
        harness.kill()
        harness.communicate()
        wait_for(lambda: not project.processes(), seconds=60)
        now = finished_trials(project)
        assert now[: len(known)] == known
        known = now
    assert known

    done = project.outpace("optimize", "--resume", "--json")
    assert (done.code, done.json["speed"]) == (0, "faster")
    assert finished_trials(project)[: len(known)] == known
    assert project.outpace("report", "--recheck", "--json").json["holds"]
    assert not project.processes()
    assert not [folder for folder in scratch.glob("outpace-*") if any(folder.iterdir())]


@pytest.mark.parametrize(
    ("full", "kibibytes"), [(".outpace", 4), (".outpace", 28), ("scratch", 64), ("scratch", 400)]
)
def test_a_full_disk_is_named_and_blamed_on_no_setting(
    project, tmp_path, loopback_only, full, kibibytes
):
    searchable(project)
    if kibibytes == 400:
        project.add("tiny.py", "# SETUP", "open('big', 'wb').write(bytes(1 << 20))")
    folder = project.folder / full if full == ".outpace" else tmp_path / full
    folder.mkdir()
    project.environment["TMPDIR"] = str(folder if full == "scratch" else tmp_path)
    before = project.contents()
    small = [*loopback_only, "--size", str(kibibytes << 10), "--tmpfs", folder]
    done = project.outpace("optimize", "--json", "--isolation", "copy", prefix=small)
    assert done.code in (1, 2)
    assert "No space left" in done.stderr or "disk is full" in done.stderr
    assert "room" in done.json["error"]["next_step"]
    assert project.contents() == before
    assert not project.processes()


UNRULY = """
import signal, subprocess, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.run(["setsid", "--fork", "env", "-i", "sleep", os.environ["NAP"]], cwd="/")
for _ in range(1024):
    os.write(1, b"\\xff\\xfe\\x1b]0;title\\x07" * 32 + b"x" * (1 << 20))
os.write(2, b"\\nValueError: \\xff\\x1b[2J\\x1b]0;title\\x07 ends here\\n")
sys.exit(3)
"""


def test_an_unruly_job_leaves_no_daemon_and_a_short_readable_message(project, isolation):
    nap = project.environment["NAP"] = f"{random.uniform(900, 999):.6f}"
    project.add("tiny.py", "# SETUP", UNRULY)
    harness = project.start(
        "outpace", "optimize", "--isolation", isolation, "--", "python", "tiny.py"
    )
    said = harness.stderr.read()
    _, status, usage = os.wait4(harness.pid, 0)
    left = [p for p in psutil.process_iter(["cmdline"]) if p.info["cmdline"] == ["sleep", nap]]
    for daemon in left:
        daemon.kill()
    assert not left
    assert os.waitstatus_to_exitcode(status) == 1
    assert "ends here" in said and len(said) < 10_000 and "\x1b" not in said
    assert usage.ru_maxrss < 800 << 10  # in KiB: less than the gigabyte that was printed


def test_a_huge_project_is_not_copied(project, isolation):
    for folder in range(100):
        (project.folder / f"data/{folder}").mkdir(parents=True)
        for number in range(1000):
            os.mknod(project.folder / f"data/{folder}/{number}.txt")
    with (project.folder / "train.bin").open("wb") as file:
        file.truncate(50 << 30)
    looks = """
assert os.path.getsize("train.bin") == 50 << 30 and os.path.exists("data/99/999.txt")
import subprocess
used = subprocess.run(["du", "--inodes", "-s", os.environ["TMPDIR"] + "/.."], \
capture_output=True).stdout
assert int(used.split()[0]) < 6000, used
"""
    project.add("tiny.py", "# SETUP", looks)
    done = project.outpace("init", "--json", "--isolation", isolation, "--", "python", "tiny.py")
    shutil.rmtree(project.folder / "data")
    assert (done.code, done.json["observed"]) == (0, True), done.stderr
