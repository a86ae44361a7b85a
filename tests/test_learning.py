"""Real trials that run out of memory, conflict or meet a faulty machine, and what the next run makes of them."""

import pytest

pytestmark = pytest.mark.slow
COMMAND = "command: python tiny.py --steps 9 --delay 0.1\nsettings:\n"


def test_the_cap_stops_a_trial_at_its_allocation_and_the_next_run_remembers(project):
    setup = """
args.delay = 0.01 if "QUICK" in os.environ else args.delay
kept = torch.ones(2**29 if "HUNGRY" in os.environ else 1)
"""
    project.add("tiny.py", "# SETUP", setup)
    project.write(
        "outpace.yaml", COMMAND + "  quick: {env: QUICK, values: [1]}\n  hungry: {env: HUNGRY, values: [1]}\n"
    )
    first = project.outpace("optimize", "--memory-cap", "1500MiB", "--json").json
    failed = first["trials"][0]
    assert (failed["fate"], failed["cause"], failed["peak_bytes"]) == ("out_of_memory", "host_oom", None)
    (change,) = first["changes"]
    assert change["name"] == "quick"
    assert 1 < change["gain_low"] < change["gain"] < change["gain_high"]
    assert first["findings"]["conflicts"] == []
    assert str(project.folder.parent) not in project.outpace("experience", "export").stdout

    second = project.outpace("optimize", "--memory-cap", "1500MiB", "--trials", "1", "--json").json
    assert (second["trials"][0]["settings"], second["trials"][0]["reason"]) == (
        {"quick": 1},
        "the best of similar experience",
    )
    assert second["findings"]["experience"][0]["trials"] == len(first["trials"]) + 1
    assert "alike" in project.outpace("report", "--markdown").stdout


def test_a_faulty_machine_is_retried_and_blames_no_setting_and_a_broken_bank_costs_a_note(project):
    project.add("tiny.py", "# SETUP", "if 'X' in os.environ: raise RuntimeError('CUDA error: uncorrectable ECC error')")
    project.write("outpace.yaml", COMMAND + "  x: {env: X, values: [1]}\n")
    project.write("../home/experience.sqlite", "not a database" * 100)
    done = project.outpace("optimize", "--json")
    assert (done.code, done.stderr.count("trial 1 again")) == (0, 2)
    assert [trial["fate"] for trial in done.json["trials"]] == ["unknown"]
    assert done.json["findings"]["conflicts"] == []
    assert any("experience bank" in note for note in done.json["notes"])


def test_a_resume_with_more_room_tries_again_and_a_finalist_that_crashes_gives_way(project):
    setup = """
args.delay = {"good": 0.05, "fragile": 0.001}.get(args.mode, args.delay)
kept = torch.ones(2**28 if args.mode == "good" else 1)
"""
    project.add("tiny.py", "# SETUP", setup, "# EACH UPDATE", "assert step < 7 or args.mode != 'fragile'")
    project.write("outpace.yaml", COMMAND + "  mode: {flag: --mode, values: [fragile, good]}\n")
    first = project.outpace("optimize", "--memory-cap", "700MiB", "--json").json
    assert (first["changes"], [trial["status"] for trial in first["trials"]]) == ([], ["failed", "failed"])
    second = project.outpace("optimize", "--resume", "--memory-cap", "8GiB", "--json").json
    assert [change["after"] for change in second["changes"]] == ["good"]
