"""A part that fails costs only that part, and a report gives each figure once."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
from conftest import TIMED
from test_rewrites import layer

from outpace import clock
from outpace.diagnose import paths, waste
from outpace.diagnose.profile import Scene, profile_of
from outpace.diagnose.recording import Recording
from outpace.journal import tables
from outpace.journal.records import Outcome, Trial
from outpace.journal.store import open_journal
from outpace.patches import rewrites
from outpace.report import charts, pages
from outpace.report.progress import Display
from outpace.search.findings import Conflict, Findings
from outpace.stages.report import report
from outpace.units import duration, size


def broken(*_):
    raise KeyError("planted")


@pytest.fixture
def run(tmp_path):
    (tmp_path / ".outpace").mkdir()
    shutil.copy(
        Path(__file__).parent / "samples/journal-1-patches.sqlite",
        tmp_path / ".outpace/journal.sqlite",
    )
    with open_journal(tmp_path, exclusive=False) as journal:
        yield journal.latest("optimize")


@pytest.mark.slow
def test_a_job_that_compiles_a_full_graph_gets_a_whole_profile(project):
    project.add(
        "layers.py", "# SETUP", "model = torch.compile(model, backend='eager', fullgraph=True)"
    )
    found = project.outpace("profile", "--json", "--", "python", "layers.py", "sync").json
    assert found["missing"] == []
    assert {finding["kind"] for finding in found["findings"]} - TIMED == {"sync"}
    assert found["peak_bytes"]["forward"] > 0


@pytest.mark.slow
def test_an_instrument_that_fails_costs_only_its_own_part(project):
    project.add("layers.py", "# SETUP", "torch.profiler.profile = None")
    found = project.outpace("profile", "--json", "--", "python", "layers.py", "sync").json
    (said,) = found["missing"]
    assert "times by operator" in said and "TypeError" in said
    assert "sync" in [finding["kind"] for finding in found["findings"]]
    assert (found["operators"], found["resident_bytes"]["weights"]) == (
        [],
        3 * 4 * (128 * 128 + 128),
    )


def test_a_detector_that_fails_costs_only_its_findings(monkeypatch):
    monkeypatch.setattr(waste, "DETECTORS", [broken])
    assert paths.warnings in paths.DETECTORS
    profile = profile_of(Recording(warnings=["falling back"]))
    assert [finding.kind for finding in profile.findings] == ["slow_path"]
    assert profile.missing == [
        "Missing: the profile's findings on broken. Outpace failed with KeyError: 'planted'."
    ]


@pytest.mark.parametrize("part", ["edits", "saving"])
def test_a_rewrite_that_fails_costs_only_itself(monkeypatch, part):
    sound = rewrites.activations.NATIVE_ACTIVATIONS
    monkeypatch.setattr(
        rewrites, "REWRITES", [dataclasses.replace(sound, name="other", **{part: broken}), sound]
    )
    text = layer("return x * x.sigmoid()")
    place = f"a.py:{text.count(chr(10))} forward"
    missing = []
    patches = rewrites.find(
        {"a.py": text}, Scene(active=[place], line_shares={place: 0.5}), missing
    )
    assert [patch.name for patch in patches] == ["native_activations"]
    assert ["the rewrite `other`" in sentence for sentence in missing] == [True]


def test_a_chart_that_fails_costs_only_itself(run, tmp_path, monkeypatch):
    monkeypatch.setattr(charts, "_trajectory", broken)
    path = report(tmp_path, run).path
    assert path.read_text().count("<svg") == 1
    for suffix in (".html", ".md", ".json"):
        assert "Missing: the chart of the trajectory" in path.with_suffix(suffix).read_text()


def test_a_page_that_fails_costs_only_itself(run, tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "html", broken)
    found = json.loads(report(tmp_path, run).path.with_suffix(".json").read_text())
    assert (found["result"], found["missing"][0].startswith("Missing: the HTML report")) == (
        "same",
        True,
    )


def test_a_report_gives_the_baseline_the_figures_of_the_confirming_pairs(run, tmp_path):
    figures = {"update_seconds": 7.77, "startup_seconds": 44.4, "peak_bytes": 5 * 2**30}
    run.put(tables.DIAGNOSIS, run.get(tables.DIAGNOSIS).model_copy(update=figures))
    run.put(
        tables.PROFILE,
        run.get(tables.PROFILE).model_copy(update={"update_seconds": 7.77, "timed_itself": False}),
    )
    view = report(tmp_path, run)
    measured = view.outcome.measurement
    for suffix in (".html", ".md"):
        text = view.path.with_suffix(suffix).read_text()
        assert (
            f"{duration(measured.update_seconds[0])}, after {duration(measured.startup_seconds[0])}"
            in text
        )
        assert not [
            figure for figure in (duration(7.77), duration(44.4), size(5 * 2**30)) if figure in text
        ]
    assert view.as_json()["profile"]["update_seconds"] == measured.update_seconds[0]


@pytest.mark.parametrize(("mfu", "shown"), [(0.01, True), (1.5, False)])
def test_no_report_gives_an_mfu_above_the_peak(run, tmp_path, mfu, shown):
    seconds = run.get(tables.OUTCOME).measurement.update_seconds[0]
    figures = {"mfu": mfu, "peak_flops": 1e9, "update_seconds": seconds}
    run.put(tables.DIAGNOSIS, run.get(tables.DIAGNOSIS).model_copy(update=figures))
    assert ("MFU" in report(tmp_path, run).path.read_text()) == shown


def test_a_patch_that_crashes_is_reported_with_its_error(run, tmp_path):
    settings = {"patch:compile": True}
    run.put(
        tables.TRIALS,
        Trial(number=9, settings=settings, status="failed", fate="broken", detail="NameError: m"),
        "9",
    )
    findings = Findings(conflicts=[Conflict(settings=settings, cause="broken", banned=True)])
    run.put(tables.OUTCOME, run.get(tables.OUTCOME).model_copy(update={"findings": findings}))
    assert report(tmp_path, run).learnt[0] == (
        "Crash",
        "patch:compile crashes, and is banned. Trial 9: NameError: m",
    )


@pytest.mark.parametrize(
    ("complete", "headline"), [(True, "No gain found"), (False, "No gain confirmed yet")]
)
def test_a_gain_that_there_was_no_time_to_confirm_is_not_denied(run, tmp_path, complete, headline):
    run.put(
        tables.TRIALS, Trial(number=9, settings={"fast": True}, status="kept", speedup=1.3), "9"
    )
    run.put(tables.OUTCOME, Outcome(result="same", command="python tiny.py", complete=complete))
    assert report(tmp_path, run).headline == headline


def test_a_small_size_is_not_shown_as_nothing():
    assert [size(number) for number in (12, 36_620, 3 << 20)] == ["12 bytes", "36 KiB", "3 MiB"]


def test_progress_states_only_what_is_left_of_the_limit(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(clock, "now", lambda: now[0])
    display = Display(100)
    for now[0] in (20.0, 130.0):
        display.doing("trial")
    assert capsys.readouterr().err.splitlines() == [
        "[0:20] trial (1:20 of the time limit left)",
        "[2:10] trial (past the time limit)",
    ]
