"""A kind of work, a check and a place each take one new file, and one line that registers it."""

import pytest
from fake_kind import with_fake_kind

CHECK = """
from outpace.verify import checks
from outpace.verify.case import RULES
from outpace.verify.verdict import CheckResult


def ranks(case):
    return CheckResult("fail", f"it has {len(case.real.candidate.ranks)} rank")


checks.CHECKS.append(checks.TrainingCheck("ranks", "workload", ranks, since=RULES))
"""
PLACE = """
from outpace.run.places import registry
from outpace.run.places.local import LocalPlace
from outpace.run.places.scheduler import Scheduler


class Annex(Scheduler):
    def place_for(self, commands):
        if any("ANNEX" in command.environment for command in commands):
            return LocalPlace(self._workspace, "annex", variables={"SCORE": "7"})


registry.SCHEDULERS.append(Annex)
"""


def test_a_new_kind_has_its_flags_its_section_and_every_command(project):
    flags = ["--kind", "fake", "--pairs-in-time", "2"]
    assert with_fake_kind(project, "init", *flags, "--", "work").code == 0
    written = project.folder / "outpace.yaml"
    assert "pairs_in_time: 2" in written.read_text()
    project.write(
        "outpace.yaml", written.read_text() + "settings: {speed: {env: SPEED, values: [2]}}\n"
    )
    assert (
        with_fake_kind(project, "optimize", "--waive", "answer", "--json").json["speedup"] is None
    )
    done = with_fake_kind(project, "optimize", "--resume", "--json").json
    assert (done["kind"], done["speed"], done["command"]) == ("fake", "faster", "SPEED=2 work")
    assert with_fake_kind(project, "report", "--recheck").code == 0
    assert "Traceback" not in (project.folder / ".outpace/debug.log").read_text()


@pytest.mark.parametrize(
    ("section", "message"),
    [("fake: {pears: 2}", "`work.fake.pears`"), ("fak: {}", "'fak' is not a kind of work")],
)
def test_a_wrong_section_of_a_new_kind_is_named(project, section, message):
    project.write("outpace.yaml", f"command: work\nwork: {{{section}}}\n")
    done = with_fake_kind(project, "doctor")
    assert done.code == 2
    assert message in done.stderr


@pytest.mark.slow
def test_a_new_check_decides_the_verdict(project):
    project.add("tiny.py")
    sides = ["--baseline", "python tiny.py", "--candidate", "python tiny.py"]
    done = project.outpace_with(CHECK, "compare", *sides, "--checks-only", "--steps", "5", "--json")
    assert (done.json["result"], done.check("ranks")["detail"]) == ("different", "it has 1 rank")


def test_a_new_place_gets_the_commands_that_it_takes(project):
    project.write("job.py", "import os\nprint('loss', os.environ['SCORE'])\n")
    sides = ["--baseline", "ANNEX=1 python job.py", "--candidate", "python job.py"]
    done = project.outpace_with(
        PLACE, "compare", "--metric", "loss", "--seeds", "3", *sides, "--json"
    )
    assert (done.json["score"]["baseline"], done.json["score"]["candidate"]) == (7, 7), done.stderr
