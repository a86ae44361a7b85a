import pytest

NO_STEP = ("    optimizer.step()\n", "")


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        ([], 2, "No command was given"),
        (["--", "no-such-program"], 2, "`no-such-program` was not found"),
        (["--", "python", "absent.py"], 1, "absent.py"),
        (["--", "python", "-c", "raise KeyError('boom')"], 1, "KeyError: 'boom'"),
        (["--", "python", "-c", "pass"], 3, "never imported torch"),
        (["--", "python", "-I", "-c", "pass"], 3, "no Python process loaded the probe"),
        (["--time", "3s", "--", "sleep", "999"], 1, "time ran out"),
        (["--time", "soon", "--", "true"], 2, "--time must be a duration"),
        (["--trials", "many", "--", "true"], 2, "--trials"),
        (["--memory-cap", "12", "--", "true"], 2, "--memory-cap must be a size"),
        (["--waive", "everything", "--", "true"], 2, "--waive takes the name of a check"),
    ],
)
def test_a_bad_command_gets_its_cause_and_a_next_step(project, words, code, said):
    done = project.outpace("optimize", "--json", *words)
    assert done.code == code
    assert said in done.stderr
    assert done.json["error"]["next_step"]
    assert done.json["result"] == ("unproven" if code == 3 else "failed")


def test_a_hung_job_is_ended(project):
    project.write("outpace.yaml", "timeout: 2s\n")
    done = project.outpace("optimize", "--", "python", "-c", "import time; time.sleep(999)")
    assert done.code == 1
    assert "made no update for 2.0 s" in done.stderr
    assert not project.processes()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("replacement", "flags", "said"),
    [
        (NO_STEP, ["--steps", "5"], "outpace_update"),
        ((), ["--steps", "2"], "ended after 2 updates"),
        (
            ("# SETUP", "inputs += torch.tensor([*os.urandom(8)]) / 256"),
            ["--steps", "6"],
            "does not repeat",
        ),
    ],
)
def test_a_job_that_cannot_be_judged_is_told_why(project, replacement, flags, said):
    project.add("tiny.py", *replacement)
    project.write("outpace.yaml", f"command: python tiny.py {' '.join(flags)}\n")
    done = project.outpace("optimize")
    assert done.code == 3
    assert said in done.stderr


@pytest.mark.parametrize("command", ["report", "apply", "search", "doctor", "compare"])
def test_a_command_with_nothing_to_work_on_says_so(project, command):
    done = project.outpace(command)
    assert done.code == 2
    assert len(done.stderr.splitlines()) == 2


def test_status_in_an_empty_folder_creates_nothing(project):
    assert project.outpace("status", "--json").json["trials"] == []
    assert list(project.folder.iterdir()) == []


def test_a_damaged_journal_is_named(project):
    project.write(".outpace/journal.sqlite", "not a database" * 100)
    done = project.outpace("status")
    assert done.code == 2
    assert "journal.sqlite" in done.stderr


def test_help_imports_nothing_heavy(project):
    done = project.run("python", "-X", "importtime", "-m", "outpace", "--help")
    assert "optimize" in done.stdout
    assert not [
        name
        for name in ("numpy", "pydantic", "rich", "scipy", "torch")
        if f" {name}\n" in done.stderr
    ]
