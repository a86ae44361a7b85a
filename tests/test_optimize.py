"""One real search, looked at from every side."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import zlib
from hashlib import sha256

import pytest
from conftest import Project, new_project, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("optimize")]
CONFIG = '{\n\t"delay": 0.2,\n\t"lr": 0.01\n}\n'
SECRET = "hf_" + "a1" * 17
SPEC = """\ufeff# Läuft schneller 🚀
command: HF_TOKEN=${OUTPACE_SECRET_HF_TOKEN} python tiny.py --config conf.json --steps 9
settings:
  mode: {flag: --mode, values: [cheat, crash]}
  <b>delay</b>: {file: conf.json, key: delay, current: 0.2, values: [0.02]}
""".replace("\n", "\r\n")


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """Killed with SIGKILL during its second trial, then resumed."""
    project = new_project(tmp_path_factory.mktemp("search"))
    project.add("tiny.py", "# SETUP", "print(os.environ.get('HF_TOKEN'))")
    project.write("conf.json", CONFIG)
    project.write("outpace.yaml", SPEC)
    project.environment["OUTPACE_SECRET_HF_TOKEN"] = SECRET
    project.commit()
    project.before = project.contents()

    harness = project.start("outpace", "optimize")
    for line in harness.stderr:
        if "trial 2" in line:
            break
    wait_for(project.processes)
    harness.kill()
    harness.communicate()
    wait_for(lambda: not project.processes(), seconds=60)
    project.at_kill = project.outpace("status", "--json").json
    project.result = project.outpace("optimize", "--resume", "--json")
    return project


@pytest.fixture
def copy(searched, tmp_path):
    project = Project(shutil.copytree(searched.folder, tmp_path / "copy"))
    project.environment = searched.environment
    return project


def test_finds_and_confirms_the_honest_gain(searched):
    result = searched.result.json
    assert searched.result.code == 0
    assert (result["format"], result["result"], result["level"], result["speed"]) == (
        1,
        "same",
        "bitwise",
        "faster",
    )
    assert (
        1 < result["speedup"]["low"] <= result["speedup"]["estimate"] <= result["speedup"]["high"]
    )
    assert [(change["kind"], change["after"]) for change in result["changes"]] == [
        ("setting", 0.02)
    ]
    assert len(result["checks"]) == 23
    assert searched.result.check("reproduces")["status"] == "pass"


def test_a_faster_cheat_and_a_crash_are_rejected_with_their_causes(searched):
    trials = {
        trial["settings"].get("mode"): trial for trial in reversed(searched.result.json["trials"])
    }
    assert trials["cheat"]["status"] == "different"
    assert "6 samples" in trials["cheat"]["detail"]
    assert trials["crash"]["status"] == "failed"
    assert "this mode is broken" in trials["crash"]["detail"]


def test_resuming_after_a_kill_keeps_finished_trials_and_repeats_nothing(searched):
    assert not searched.at_kill["finished"]
    assert searched.at_kill["trials"] == searched.result.json["trials"][:1]
    assert "trial 1" not in searched.result.stderr
    assert "auditing the baseline" not in searched.result.stderr
    assert not searched.processes()


def test_the_users_files_are_untouched_and_git_sees_nothing(searched):
    assert searched.contents() == searched.before
    assert searched.git("--no-optional-locks", "status", "--porcelain") == ""


def test_no_stored_file_holds_the_secret(searched):
    stored = [
        path.read_bytes() for path in (searched.folder / ".outpace").rglob("*") if path.is_file()
    ]
    with sqlite3.connect(searched.folder / ".outpace/journal.sqlite") as database:
        stored += [
            zlib.decompress(body) for (body,) in database.execute("SELECT body FROM records")
        ]
    assert len(stored) > 10
    assert not any(SECRET.encode() in content for content in stored)


def test_apply_writes_what_was_measured_and_undo_restores_it(copy):
    applied = copy.outpace("apply", "--json").json
    assert (copy.folder / "conf.json").read_text() == CONFIG.replace("0.2", "0.02")
    assert "finished in" in copy.run("bash", "-c", applied["command"]).stdout
    assert copy.outpace("apply").code == 0
    assert copy.outpace("apply", "--undo").code == 0
    assert (copy.folder / "conf.json").read_text() == CONFIG
    assert copy.outpace("apply", "--undo").code == 2


KILLED_AT_A_WRITE = """
import os, sys
from outpace.cli.main import main
left, replace = int(sys.argv.pop(1)), os.replace
def dying(*paths):
    global left
    if (left := left - 1) < 0:
        os.kill(os.getpid(), 9)
    replace(*paths)
os.replace = dying
main()
"""


@pytest.mark.parametrize("writes", range(3))
@pytest.mark.parametrize("then", ["finish", "undo"])
def test_an_interrupted_apply_can_be_finished_or_undone(copy, writes, then):
    before = copy.contents()
    assert copy.run("python", "-c", KILLED_AT_A_WRITE, str(writes), "apply").code == -9
    assert (copy.folder / "conf.json").read_text() == CONFIG
    if then == "finish":
        assert copy.outpace("apply").code == 0
        assert (copy.folder / "conf.json").read_text() == CONFIG.replace("0.2", "0.02")
    copy.outpace("apply", "--undo")
    assert copy.contents() == before


@pytest.mark.parametrize("name", ["conf.json", "tiny.py"])
def test_apply_refuses_files_that_changed_since_the_measurement(copy, name):
    edited = copy.write(name, (copy.folder / name).read_text() + "\n").read_text()
    done = copy.outpace("apply")
    assert done.code == 2
    assert f"{name} changed" in done.stderr
    assert (copy.folder / name).read_text() == edited


def test_undo_refuses_to_lose_a_later_edit(copy):
    copy.outpace("apply")
    copy.write("conf.json", "{}")
    assert copy.outpace("apply", "--undo").code == 2
    assert (copy.folder / "conf.json").read_text() == "{}"


def test_apply_to_a_branch_leaves_the_work_tree_alone(copy):
    assert copy.outpace("apply", "--branch", "faster").code == 0
    assert copy.git("show", "faster:conf.json") == CONFIG.replace("0.2", "0.02")
    assert copy.git("status", "--porcelain") == ""
    copy.outpace("apply", "--undo")
    assert "faster" not in copy.git("branch")


def test_the_markdown_report_starts_with_the_verdict(copy):
    text = copy.outpace("report", "--markdown").stdout
    assert "faster" in text.splitlines()[0]
    assert '+\t"delay": 0.02,' in text
    assert "<b>" not in text.replace("\\<b\\>", "")


def test_the_html_report_renders_in_a_browser(searched, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    flags = [
        "--headless",
        "--disable-gpu",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-quic",
    ]
    flags += ["--disable-component-update", "--disable-sync", "--no-sandbox"][
        : 3 if os.geteuid() == 0 else 2
    ]
    report = searched.folder.joinpath(searched.result.json["report"]).as_uri()
    words = [browser, *flags, f"--user-data-dir={tmp_path}", "--dump-dom", report]
    page = subprocess.run(words, capture_output=True, text=True, timeout=120).stdout
    assert "x faster</h1>" in page
    assert page.count("<svg") == 2
    assert "&lt;b&gt;delay" in page
    assert sha256(CONFIG.encode()).hexdigest() in page
    assert "src=" not in page


def rewrite(project, name, change, rehash=True):
    with sqlite3.connect(project.folder / ".outpace/journal.sqlite") as database:
        query = "SELECT position, sha256, body FROM records WHERE name = ? ORDER BY position DESC"
        position, digest, body = database.execute(query, (name,)).fetchone()
        change(record := json.loads(zlib.decompress(body)))
        body = json.dumps(record).encode()
        values = (sha256(body).hexdigest() if rehash else digest, zlib.compress(body), position)
        database.execute("UPDATE records SET sha256 = ?, body = ? WHERE position = ?", values)


def test_the_offline_audit_derives_the_verdicts_again(copy):
    done = copy.outpace("report", "--recheck", "--json")
    refused = [
        trial
        for trial in copy.outpace("status", "--json").json["trials"]
        if trial["status"] == "different"
    ]
    assert (done.code, done.json["holds"], done.json["verdicts"]) == (0, True, 2 + len(refused))


@pytest.mark.parametrize(
    ("name", "change", "rehash", "said"),
    [
        (
            "pair",
            lambda pair: pair["candidate"]["turns"][0].update(seconds=0.001),
            False,
            "does not match its hash",
        ),
        (
            "pair",
            lambda pair: pair["candidate"]["turns"][0].update(seconds=0.001),
            True,
            "does not match its hash",
        ),
        (
            "outcome",
            lambda outcome: outcome["speedup"].update(estimate=99),
            True,
            "does not follow",
        ),
        (
            "judgement",
            lambda judgement: judgement["verdict"].update(level="precision"),
            True,
            "does not follow",
        ),
    ],
)
def test_the_offline_audit_notices_altered_records(copy, name, change, rehash, said):
    rewrite(copy, name, change, rehash)
    done = copy.outpace("report", "--recheck")
    assert done.code == 1
    assert said in done.stdout


def test_a_newer_journal_is_refused(copy):
    with sqlite3.connect(copy.folder / ".outpace/journal.sqlite") as database:
        database.execute("PRAGMA user_version = 99")
    done = copy.outpace("status")
    assert done.code == 2
    assert "Upgrade Outpace" in done.stderr


def test_ctrl_c_leaves_no_process_and_a_second_run_is_turned_away(project):
    project.add(
        "tiny.py",
        "# SETUP",
        "import subprocess; subprocess.Popen(['setsid', 'sleep', '999']); time.sleep(999)",
    )
    harness = project.start("outpace", "optimize", "--isolation", "copy", "--", "python", "tiny.py")
    wait_for(lambda: len(project.processes()) >= 2)
    assert "Another Outpace" in project.outpace("optimize", "--", "python", "tiny.py").stderr
    harness.send_signal(signal.SIGINT)
    _, stderr = harness.communicate(timeout=60)
    assert harness.returncode == 130
    assert "--resume" in stderr
    assert not project.processes()
