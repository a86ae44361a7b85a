"""What users stored with a released Outpace opens in every later one.

These samples are never rewritten.
"""

import json
import shutil
from pathlib import Path

import pytest
import typer

from outpace.cli.main import app
from outpace.job import yaml_file
from outpace.journal.store import open_journal
from outpace.operations.recheck import recheck
from outpace.verify import checks
from outpace.verify.case import RULES
from outpace.verify.verdict import CheckResult

SAMPLES = Path(__file__).parent / "samples"


def test_an_outpace_yaml_of_format_1_opens():
    job = yaml_file.read(SAMPLES / "outpace-1.yaml")
    assert job.launch.words[0] == "torchrun"
    assert job.completed({"micro": 8}) == {"micro": 8, "accum": 2}
    assert job.locked.holds("data/train.bin")


def test_a_journal_of_format_1_opens_whole(project):
    (project.folder / ".outpace").mkdir()
    shutil.copy(SAMPLES / "journal-1.sqlite", project.folder / ".outpace/journal.sqlite")
    report = project.outpace("report", "--json").json
    assert (report["result"], report["speed"], report["changes"][0]["name"]) == (
        "same",
        "faster",
        "delay",
    )
    assert [trial["status"] for trial in project.outpace("status", "--json").json["trials"]] == [
        "failed",
        "failed",
        "kept",
    ]
    assert project.outpace("report", "--recheck", "--json").json["holds"]


def test_a_bank_and_an_export_of_format_1_open_whole(project):
    def exported():
        return project.outpace("experience", "export").json["studies"]

    project.write("../home/experience.sqlite", (SAMPLES / "experience-1.sqlite").read_bytes())
    stored = json.loads((SAMPLES / "experience-1.json").read_text())["studies"]
    assert exported() == stored
    project.outpace("experience", "forget", "--all")
    project.outpace("experience", "import", SAMPLES / "experience-1.json")
    assert exported() == stored


def test_a_journal_of_format_1_with_patches_opens_whole(project):
    project.write(".outpace/journal.sqlite", (SAMPLES / "journal-1-patches.sqlite").read_bytes())
    report = project.outpace("report", "--json").json
    assert [(change["name"], change["author"]) for change in report["changes"]] == [
        ("wait_less", "agent")
    ]
    assert (report["patches"][-1]["files"], report["restrictions"]["topics"]) == (
        ["tiny.py"],
        ["compilation"],
    )
    assert report["profile"]["findings"][0]["kind"] == "host_work"
    assert project.outpace("report", "--recheck", "--json").json["holds"]


def test_a_journal_of_format_1_from_evolve_opens_whole(project):
    project.write(".outpace/journal.sqlite", (SAMPLES / "journal-1-evolve.sqlite").read_bytes())
    report = project.outpace("report", "--json").json
    assert (report["kind"], report["score"]["standing"], len(report["evolution"]["bests"])) == (
        "metric",
        "better",
        2,
    )
    assert project.outpace("report", "--recheck", "--json").json["holds"]


def test_a_pattern_of_format_1_opens(project):
    project.write("../home/patterns/wait-less.yaml", (SAMPLES / "pattern-1.yaml").read_bytes())
    found = project.outpace("patterns", "list", "--json").json
    assert (found["patterns"][-1]["how"], found["problems"]) == ("Waiting takes time.", [])


def lost(stored, now, path=""):
    """Keys may be added, and sentences reworded."""
    if isinstance(stored, dict) and isinstance(now, dict):
        return [
            found
            for key in stored
            for found in lost(stored[key], now.get(key, ...), f"{path}.{key}")
        ]
    if isinstance(stored, list) and isinstance(now, list) and len(stored) == len(now):
        return [found for pair in zip(stored, now, strict=True) for found in lost(*pair, path)]
    return (
        []
        if stored == now or (path in (".report", ".summary") and type(stored) is type(now))
        else [path]
    )


def test_the_json_of_format_1_is_still_given(project):
    project.write(".outpace/journal.sqlite", (SAMPLES / "journal-1-patches.sqlite").read_bytes())
    stored = json.loads((SAMPLES / "report-1.json").read_text())
    assert lost(stored, project.outpace("report", "--json").json) == []


def test_a_check_that_a_later_version_adds_leaves_stored_verdicts_whole(tmp_path, monkeypatch):
    (tmp_path / ".outpace").mkdir()
    shutil.copy(SAMPLES / "journal-1.sqlite", tmp_path / ".outpace/journal.sqlite")

    def problems(since):
        rule = checks.TrainingCheck(
            "new", "numerics", lambda case: CheckResult("fail", "always"), since
        )
        with monkeypatch.context() as patch, open_journal(tmp_path, exclusive=False) as journal:
            patch.setattr(checks, "CHECKS", [*checks.CHECKS, rule])
            return recheck(journal.latest())[1]

    assert problems(since=2) == []
    assert "does not follow from its evidence" in problems(since=1)[0]


def test_every_check_names_the_version_of_the_rules_that_added_it():
    """A new check needs `since=RULES`, after raising RULES, or stored runs fail `--recheck`."""
    assert sum(rule.since == 1 for rule in checks.CHECKS) == 20
    assert max(rule.since for rule in checks.CHECKS) <= RULES


@pytest.mark.parametrize("kind", ["function", "serving"])
def test_a_journal_of_format_1_of_other_work_opens_whole(project, kind):
    project.write(".outpace/journal.sqlite", (SAMPLES / f"journal-1-{kind}.sqlite").read_bytes())
    report = project.outpace("report", "--json").json
    assert (report["kind"], report["result"], report["speed"]) == (kind, "same", "faster")
    assert project.outpace("report", "--recheck", "--json").json["holds"]


def test_every_command_still_takes_the_flags_of_format_1():
    for name, flags in json.loads((SAMPLES / "flags-1.json").read_text()).items():
        command = typer.main.get_command(app)
        for word in name.split()[1:]:
            command = command.commands[word]
        assert set(flags) <= {flag for parameter in command.params for flag in parameter.opts}, name
