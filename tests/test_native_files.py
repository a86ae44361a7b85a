"""Native code, shells and child processes see what the job wrote.

The user's files stay as they are.
"""

import os
import sqlite3
import subprocess
import sys
import tempfile

import pytest
from conftest import hashes, run_in_a_trial

from outpace.run.isolation import preload

LIBRARIES = """
import ctypes, glob, os, sqlite3, subprocess, sys
import datasets, h5py, numpy as np, pyarrow as pa, pyarrow.parquet as pq
from safetensors.numpy import load_file, save_file

for folder in sys.argv[1:]:
    save_file({"w": np.ones(3)}, f"{folder}/old.bin")
    assert load_file(f"{folder}/old.bin")["w"].sum() == 3
    os.makedirs(f"{folder}/new/shards")
    pq.write_table(pa.table({"x": [1, 2]}), f"{folder}/new/shards/0.parquet")
    assert pq.read_table(f"{folder}/new/shards", memory_map=True).num_rows == 2
    rows = datasets.Dataset.from_parquet(f"{folder}/new/shards/0.parquet", \
cache_dir=f"{folder}/cache")
    rows.map(lambda row: {"y": row["x"] + 1}).save_to_disk(f"{folder}/saved")
    assert list(datasets.load_from_disk(f"{folder}/saved")["y"]) == [2, 3]
    with h5py.File(f"{folder}/a.h5", "w") as file:
        file["x"] = [5]
    with h5py.File(f"{folder}/a.h5", "r+") as file:
        assert file["x"][0] == 5
    with sqlite3.connect(f"{folder}/old.db") as database:
        database.execute("INSERT INTO t VALUES (2)")
    assert sqlite3.connect(f"{folder}/old.db").execute("SELECT sum(x) FROM t").fetchone() == (3,)
    np.memmap(f"{folder}/log", mode="r+")[:3] = list(b"new")
    assert subprocess.check_output(["cat", f"{folder}/log"], env={}) == b"new"
    assert {"a.h5", "log"} <= {os.path.basename(name) for name in glob.glob(f"{folder}/*")}
    subprocess.run(["cc", "-shared", "-xc", "-o", f"{folder}/a.so", "-"], \
input=b"int f() {return 7;}", check=True)
    assert ctypes.CDLL(f"{folder}/a.so").f() == 7
"""
SHELL = """
set -eu
cd "$1"
echo a > new.log; echo b >> log; cat new.log log
sed -i s/old/edited/ log; cat log
mkdir -p x/y; cp -r tree x/y/; mv tree moved; ls tree || echo gone
mkdir tree; ls tree; echo z > tree/z; ls -R tree moved x
rm -r moved; mv x/y/tree moved; cat moved/deep/leaf
rmdir kept || echo not empty
rm kept/one; cat kept/one || echo removed; echo again > kept/one; cat kept/one
rm -r kept; mkdir -p kept/deep; find kept
ln -s log soft; ln old.bin hard; echo c >> soft; : > hard; cat log; wc -c old.bin
printf '#!/bin/sh\\necho ran\\n' > tool; chmod +x tool; ./tool
tar cf all.tar moved; rm -r moved; tar xf all.tar; (cd moved/deep; cat ../../log leaf)
name=$(mktemp -p .); echo temporary > "$name"; mv "$name" old.db; cat old.db
touch -d 2001-01-01 log; date -r log +%Y
ls | grep -v '^[0-9]*$'
"""


def fill(folder, entries=0):
    for name in ("tree/deep/leaf", "kept/one", "kept/deep/two", "log", *map(str, range(entries))):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("old")
    (folder / "old.bin").write_bytes(bytes(300_000))
    with sqlite3.connect(folder / "old.db") as database:
        database.execute("CREATE TABLE t AS SELECT 1 AS x")
    return folder


def test_native_libraries_read_what_the_job_wrote(project, any_isolation, tmp_path):
    folders = [fill(tmp_path / "elsewhere"), fill(project.folder / "out")]
    fill(project.folder / "large", 600)
    project.write("job.py", LIBRARIES)
    before = hashes(tmp_path)
    ended = run_in_a_trial(
        project, any_isolation, sys.executable, "job.py", *map(str, folders), "large"
    )
    assert ended.cause == "ended", ended.output
    assert hashes(tmp_path) == before


@pytest.mark.parametrize("folder", ["../elsewhere", "large", "small"])
def test_a_shell_script_prints_what_it_would_without_a_trial(
    project, any_isolation, tmp_path, folder
):
    fill(project.folder / folder, 600 * (folder == "large"))
    script = project.write("run.sh", f"exec 2>/dev/null\n{SHELL}")
    before = hashes(tmp_path)
    ended = run_in_a_trial(project, any_isolation, "bash", "run.sh", folder)
    assert hashes(tmp_path) == before
    plain = subprocess.run(
        ["bash", script, folder], cwd=project.folder, capture_output=True, text=True, check=True
    )
    assert (ended.cause, ended.output.split()) == ("ended", plain.stdout.split())


def test_a_file_is_the_same_by_its_relative_and_its_absolute_path(project, any_isolation):
    fill(project.folder / "logs", 600)
    script = (
        'echo 1 > a; cat "$0/a"; echo 2 > "$0/b"; cat b; '
        'echo 3 > logs/new.log; cat "$0/logs/new.log" logs/../a'
    )
    script += "; rm -r logs/; mkdir logs; ls logs"
    before = hashes(project.folder)
    ended = run_in_a_trial(project, any_isolation, "bash", "-ec", script, str(project.folder))
    assert (ended.cause, ended.output.split()) == ("ended", ["1", "2", "3", "1"])
    assert hashes(project.folder) == before


def test_without_a_compiler_python_is_diverted_and_a_failure_names_the_isolation(
    project, isolation, tmp_path, monkeypatch
):
    monkeypatch.setattr(preload, "build", lambda folder: None)
    code = f"""
import os, sqlite3
os.makedirs({str(tmp_path / "out")!r})
open({str(tmp_path / "out/a")!r}, "w").write("seen")
print(open({str(tmp_path / "out/a")!r}).read())
sqlite3.connect({str(tmp_path / "out/a.db")!r})
"""
    failure = run_in_a_trial(project, isolation, sys.executable, "-c", code)
    assert failure.output.startswith("seen")
    assert "install a C compiler" in failure.as_error(1).next_step
    assert not (tmp_path / "out").exists()


def test_a_large_database_is_read_in_place(project, isolation, tmp_path):
    database = fill(tmp_path / "data") / "old.db"
    os.truncate(database, 2 << 30)
    code = (
        f"import sqlite3; base = sqlite3.connect({str(database)!r}); "
        "print(*base.execute('SELECT x FROM t'))"
    )
    failure = run_in_a_trial(
        project, isolation, sys.executable, "-c", f"{code}; base.execute('DELETE FROM t')"
    )
    assert failure.output.startswith("(1,)")
    assert "isolation refused a write" in failure.as_error(1).next_step


def test_a_program_that_the_library_cannot_enter_is_told_about_the_isolation(
    project, isolation, tmp_path
):
    source = (
        b"#include <stdio.h>\n"
        b'int main(int n, char **w) { fopen(w[1], "w"); perror(w[1]); return 1; }'
    )
    subprocess.run(
        ["cc", "-static", "-xc", "-o", project.folder / "tool", "-"], input=source, check=True
    )
    for script in (f"./tool {tmp_path}/a", f"mkdir {tmp_path}/new; ./tool {tmp_path}/new/a"):
        assert (
            "the trial's isolation"
            in run_in_a_trial(project, isolation, "sh", "-c", script).as_error(1).next_step
        )
    assert os.listdir(tmp_path) == [project.folder.name]


def test_scratch_may_have_a_space_in_its_path(project, isolation, tmp_path, monkeypatch):
    (tmp_path / "my scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "my scratch"))
    ended = run_in_a_trial(
        project, isolation, "sh", "-c", f"echo seen > {tmp_path}/a; env -i cat {tmp_path}/a"
    )
    assert (ended.output, (tmp_path / "a").exists()) == ("seen", False)
