"""Real trials that run out of memory, crash late or meet a faulty machine."""

import pytest

SETUP = """
args.delay = {"good": 0.12, "fragile": 0.001}.get(args.mode, args.delay)
kept = torch.empty(2**33 if args.mode == "hungry" else 1)
if args.mode == "faulty":
    raise RuntimeError("CUDA error: uncorrectable ECC error")
"""


@pytest.mark.slow
def test_each_failed_trial_has_its_cause_and_the_next_finalist_is_delivered(project):
    late_crash = "assert step < 7 or args.mode != 'fragile'"
    project.add("tiny.py", "# SETUP", SETUP, "# EACH UPDATE", late_crash)
    project.write(
        "outpace.yaml",
        "command: python tiny.py --steps 9 --delay 0.3\n"
        "settings: {mode: {flag: --mode, values: [hungry, faulty, fragile, good]}}\n",
    )
    every_value = "import outpace.proposers.searcher as s; s.WORTH_A_TRIAL = 0"
    done = project.outpace_with(every_value, "optimize", "--memory-cap", "1500MiB", "--json")
    trials = {trial["settings"]["mode"]: trial for trial in done.json["trials"]}
    hungry = trials["hungry"]
    assert (hungry["fate"], hungry["cause"], hungry["peak_bytes"]) == (
        "out_of_memory",
        "host_oom",
        None,
    )
    assert (trials["faulty"]["fate"], done.stderr.count("again: mode=faulty")) == ("unknown", 2)
    assert trials["fragile"]["status"] == "failed"
    assert [change["after"] for change in done.json["changes"]] == ["good"]
    assert str(project.folder.parent) not in project.outpace("experience", "export").stdout
