"""Sweeps, `outpace replay` and the experience bank."""

import itertools
import sqlite3

import pytest

from outpace.errors import OutpaceError
from outpace.experience import sweeps

HEAD = (
    "task,device,device_memory_gib,knob.tile,knob.unroll,knob.mode,"
    "status,throughput,peak_memory_gib"
)
MODES = {"rows": 1.0, "blocks": 1.4}


def table(tasks=("first", "second")):
    lines = [HEAD]
    for task, tile, unroll, mode in itertools.product(
        tasks, (1, 2, 4, 8, 16, 32), (1, 2, 4, 8), MODES
    ):
        speed = 1000.5 * MODES[mode] / (tile / 4 + 4 / tile) / (unroll / 2 + 2 / unroll)
        result = "oom,," if tile * unroll > 64 else f"ok,{speed:.2f},{1.5 + tile * unroll / 8}"
        lines.append(f"{task},{task.upper()},10,{tile},{unroll},{mode},{result}")
    return "\n".join(lines) + "\n"


def european(text):
    return text.replace(",", ";").replace(".", ",").replace("knob,", "knob.")


def studies(path):
    return [(task.study().id, task.profile) for task in sweeps.read(path)]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        european,
        lambda text: ("sep=;\nMessungen für März;;;\n;;;\n" + european(text)).encode("cp1252"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: text.upper(),
        lambda text: "Sweep, by task\n\n" + text.replace("\n", ",,\n,,,\n\n"),
        lambda text: "".join(
            '"' + line.replace(";", '", "') + '"\r' for line in european(text).splitlines()
        ),
        lambda text: table(["first"]) + table(["second"]),
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(project, saved):
    assert studies(project.write("saved.csv", saved(table()))) == studies(
        project.write("clean.csv", table())
    )


@pytest.mark.parametrize(
    ("rows", "speeds"),
    [
        ("1;ok;258,043\n2;ok;1.234,5", [258.043, 1234.5]),
        ("1;ok;258,043\n2;ok;217,637", [258.043, 217.637]),
        ("1;ok;258.043\n2;ok;3.135.209", [258043, 3135209]),
        ("1;ok;24.100\n2;ok;980", [24100, 980]),
        ("64,64;ok;10.125\n2;ok;9.5", [10.125, 9.5]),
        ("1;ok;1,234\n2;ok;12.5", [1234, 12.5]),
        ("1;ok;1\u202f234,5\n2;ok;3,1E+06", [1234.5, 3.1e6]),
    ],
)
def test_the_whole_file_decides_what_a_comma_means(project, rows, speeds):
    (task,) = sweeps.read(project.write("t.csv", f"knob.a;status;throughput\n{rows}\n"))
    assert [result.speed for result in task.results] == speeds


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "is empty"),
        ("a,b\n1,2\n", "line 1: no header"),
        ("Title\nknob.a,status\n1,ok\n", "line 2: the header has no column throughput"),
        ("knob.a,status,throughput\n\n1,ok,fast\n", "line 3: throughput must be a number"),
        ("knob.a,status,throughput\n1,ok,\n", "line 2: a run that is ok needs"),
        ("knob.a,status,throughput\n1,maybe,2\n", "line 2: status must be"),
        ("knob.a,status,throughput\n1,ok,2,5\n", "line 2: 4 cells for 3 columns"),
        ('knob.a,status,throughput\n1,ok,"2\n2,ok,3\n', "line 2: a quotation mark"),
        (
            "task,device,knob.a,status,throughput\nt,A,1,ok,2\nt,B,1,ok,3\n",
            "line 3: the task 't' is on a second",
        ),
        ("knob.a,Knob.A,status,throughput\n", "line 1: the column 'knob.a' is there twice"),
    ],
)
def test_a_broken_table_is_refused_with_its_line(project, text, said):
    with pytest.raises(OutpaceError) as refusal:
        sweeps.read(project.write("t.csv", text))
    assert said in refusal.value.cause


def replay(project, *more, trials="12"):
    return project.outpace(
        "replay", "t.csv", "--task", "second", "--trials", trials, "--json", *more
    ).json


def test_replay_repeats_and_sees_only_the_rows_that_it_tried(project):
    project.write("t.csv", table())
    found = replay(project)
    assert len(set(found["tried"])) == 12
    assert found["share_of_best"] == 1
    head, *rows = table(["second"]).splitlines()
    hidden = [
        row if i in found["tried"] else ",".join([*row.split(",")[:6], "ok,9999,1"])
        for i, row in enumerate(rows)
    ]
    project.write("t.csv", "\n".join([head, *hidden]))
    assert replay(project)["tried"] == found["tried"]
    assert sorted(replay(project, trials="99")["tried"]) == list(range(48))
    assert not (project.folder.parent / "home").exists()


def test_replay_learns_from_the_other_tasks_but_not_from_its_own(project):
    project.write("t.csv", table())
    found = replay(project, "--experience", "t.csv", trials="1")
    assert (found["experience"], found["share_of_best"]) == (["first"], 1)
    assert "'first', 'second'" in project.outpace("replay", "t.csv", "--task", "third").stderr


def test_a_bank_is_filled_shared_and_emptied(project):
    def experience(*words):
        return project.outpace("experience", *words, "--json").json

    secret = "hf_" + "a1" * 17
    text = table().replace("rows", "/data/ada/rows.bin").replace("blocks", secret)
    project.write(
        "t.csv",
        text.replace("\n", ",hunter2,acme.jsonl\n").replace(
            "hunter2,acme.jsonl", "password,file", 1
        ),
    )
    assert experience("list")["studies"] == []
    assert [experience("import", "t.csv")["new"] for _ in range(2)] == [2, 0]
    before = experience("show", "first")
    assert len(before["records"]) == 48
    assert "48 trials" in project.outpace("experience", "show", before["id"][:6]).stdout
    experience("export", "team.json")
    assert not any(
        text in (project.folder / "team.json").read_text()
        for text in ("/data", "acme", "hunter2", secret)
    )
    experience("forget", "first")
    assert [study["name"] for study in experience("list")["studies"]] == ["second"]
    assert project.outpace("experience", "forget", "first").code == 2
    experience("forget", "--all")
    assert experience("import", "team.json")["trials"] == 96
    assert experience("show", "first") == before


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{"format": 9}', "Upgrade Outpace"),
        ('{"format": 1,\n"studies": [', "line 2"),
        ('{"format": 1}', "studies"),
    ],
)
def test_a_bad_export_adds_nothing(project, text, said):
    project.write("t.csv", table())
    project.write("bad.json", text)
    done = project.outpace("experience", "import", "t.csv", "bad.json")
    assert done.code == 2
    assert said in done.stderr
    assert project.outpace("experience", "list", "--json").json["studies"] == []


def test_two_writers_lose_nothing_and_a_newer_bank_is_refused(project):
    files = [project.write(f"{name}.csv", table([name])) for name in "abcd"]
    writers = [project.start("outpace", "experience", "import", file) for file in files]
    assert [(writer.communicate(), writer.returncode)[1] for writer in writers] == [0] * 4
    listed = project.outpace("experience", "list", "--json").json
    assert len(listed["studies"]) == 4
    with sqlite3.connect(listed["bank"]) as database:
        database.execute("PRAGMA user_version = 99")
    assert "Upgrade Outpace" in project.outpace("experience", "list").stderr
