"""Limits on latency: their intervals, the arrivals, and a search of a simulated server."""

import json
import math
import threading
import time

import numpy as np
import pytest
from fake_kind import FakeWork
from judging import session_in

from outpace.errors import OutpaceError
from outpace.experience.bank import open_bank
from outpace.job import yaml_file
from outpace.job.kinds import Serving
from outpace.job.locks import Locks
from outpace.job.spec import Job
from outpace.journal import tables
from outpace.operations.recheck import recheck
from outpace.report import pages
from outpace.report.view import View
from outpace.stages.optimize import optimize
from outpace.verify import limits
from outpace.verify.loads import Load, are_streamed
from outpace.verify.replies import Answer
from outpace.workloads.serving import traffic
from outpace.workloads.serving.schedule import Schedule
from outpace.workloads.serving.serving import ServingWork


def load_of(first_seconds, numbers=None, writing=0.3, seconds=10.0, tokens=4):
    answers = [
        Answer(
            request=number,
            text="abcd",
            token_count=tokens,
            first_seconds=first,
            seconds=first + writing,
        )
        for number, first in zip(numbers or range(len(first_seconds)), first_seconds, strict=True)
    ]
    return Load(answers=answers, seconds=seconds, streams=are_streamed(answers))


def status(limit, loads):
    return limits.in_fresh_runs({"ttft_p99": limit}, loads, loads[0]).status


@pytest.mark.parametrize(
    ("typed", "name"),
    [("p99_ttft", "ttft_p99"), ("TPOT-p99.9", "tpot_p99.9"), ("median_ttft", "ttft_p50")],
)
def test_a_percentile_has_several_spellings(typed, name):
    assert Serving(requests="r", limits={typed: 1.0}).limits == {name: 1.0}


@pytest.mark.parametrize("name", ["ttft_p100", "ttft_p0", "throughput_p99", "p99", "latency"])
def test_an_unknown_figure_is_refused_with_the_known_ones(name):
    with pytest.raises(ValueError, match="such as ttft_p99"):
        Serving(requests="r", limits={name: 1.0})


def test_fixed_arrivals_make_the_limited_latency_the_objective(tmp_path):
    assert Serving(requests="r", limits={"tpot_p50": 1.0}).objective == "throughput"
    assert Serving(requests="r", rate=2.0, limits={"tpot_p50": 1.0}).objective == "tpot_p50"
    assert Serving(requests="r", timestamps=True).objective == "ttft"
    job = Job(command="s", serving=Serving(requests="r", rate=2.0, objective="throughput"))
    (tmp_path / "outpace.yaml").write_text(yaml_file.text(job))
    assert yaml_file.of_project(tmp_path).serving.objective == "throughput"


def test_a_p99_has_no_upper_end_until_there_are_enough_requests():
    needed = limits.requests_needed("ttft_p99", 3)
    assert 0.99**needed <= 0.011 / 2 < 0.99 ** (needed - 1)
    assert status(9, [load_of([1.0] * (needed // 3))] * 3) == "unchecked"
    assert status(9, [load_of([1.0] * (needed // 3 + 1))] * 3) == "pass"


def test_a_limit_holds_only_if_the_whole_interval_does():
    steady = [load_of([1.0] * 200)] * 3
    assert (status(1.01, steady), status(0.99, steady)) == ("pass", "fail")
    assert status(1.2, [load_of([seconds] * 200) for seconds in (0.9, 1.0, 1.1)]) == "unchecked"
    assert status(1.2, [*steady[:2], load_of([1.0] * 199 + [5.0])]) == "unchecked"


def waits_in_a_queue(generator, busy):
    """Return 140 waits at one server that is busy for this share of the time."""
    walk = np.cumsum(generator.exponential(busy, 140) - generator.exponential(1, 140))
    return walk - np.minimum(np.minimum.accumulate(walk), 0) + 0.1


@pytest.mark.parametrize(("busy", "fewest_bounded"), [(0.3, 30), (0.7, 0)])
def test_no_upper_end_lies_below_the_percentile_of_a_queue(busy, fewest_bounded):
    """Slow requests come together in a queue, so they must not count as independent."""
    generator = np.random.default_rng(0)
    truth = np.quantile([waits_in_a_queue(generator, busy) for _ in range(2000)], 0.99)
    below = bounded = 0
    for _ in range(30):
        loads = [load_of(waits_in_a_queue(generator, busy)) for _ in range(27)]
        for load in loads:
            load.arrives_at_random = True
        highs = [limits.measured("ttft_p99", loads[:runs], loads[0]).high for runs in (4, 12, 27)]
        below += any(high < truth for high in highs if high)
        bounded += any(highs)
    assert below <= 1 and bounded >= fewest_bounded


def test_a_server_gains_no_time_for_each_token_by_buffering_or_by_overcounting():
    honest = load_of([1.0] * 4)
    assert honest.figure("tpot_p50", honest) == pytest.approx(0.1)
    assert load_of([1.3] * 4, writing=1e-5).figure("tpot_p50", honest) > 0.4
    assert load_of([1.0] * 4, tokens=400).figure("tpot_p50", honest) == pytest.approx(0.1)
    assert load_of([60.0] * 4).figure("tpot_p50", honest) == pytest.approx(0.1)


def test_a_server_gains_nothing_by_pacing_finished_answers_or_by_not_counting():
    honest = load_of([1.0] * 4)
    assert load_of([1.3] * 4, writing=0.004).figure("tpot_p50", honest) > 0.4
    assert load_of([1.3] * 4, writing=0, tokens=1).figure("tpot_p50", honest) > 0.4


@pytest.mark.parametrize(
    ("goal", "writing", "expected"),
    [("ttft", 0.3, "fail"), ("ttft_p50", 0.3, "unchecked"), ("ttft", 0.0, "unchecked")],
)
def test_an_audit_fails_a_limit_only_where_it_shows_the_latency(goal, writing, expected):
    audit = load_of([2.5] * 4, writing=writing)
    assert limits.in_an_audit({goal: 2.0}, audit, audit).status == expected


def test_only_a_percentiles_open_interval_blocks_the_verdict():
    loads = [load_of([seconds] * 200) for seconds in (0.9, 1.0, 1.1)]
    mean, median = (limits.in_fresh_runs({g: 1.2}, loads, loads[0]) for g in ("ttft", "ttft_p50"))
    assert (mean.status, mean.required, median.required) == ("unchecked", False, True)


def test_a_growing_queue_is_told_from_a_steady_one():
    assert load_of([0.1 * number for number in range(1, 41)]).falls_behind
    assert not load_of([0.1, 3.0] * 20).falls_behind


def schedule_of(folder, lines, **wanted):
    (folder / "r.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return Schedule(folder, Serving(requests="r.jsonl", **wanted))


def test_random_arrivals_have_the_rate_and_differ_by_seed(tmp_path):
    schedule = schedule_of(tmp_path, ["a"] * 30, rate=4.0)
    assert schedule.offsets(schedule.searched)[-1] == pytest.approx(19 / 4)
    first, again, other = (schedule.offsets(schedule.every, seed) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("key", "times"),
    [
        ("timestamp", [1772366403, 1772366400, "1772366400.5"]),
        ("timestamp_ms", [3000, 0, 500]),
        (
            "timestamp",
            ["2026-03-01T13:00:03+01:00", "2026-03-01 12:00:00", "2026-03-01T12:00:00.5Z"],
        ),
    ],
)
def test_a_trace_is_sent_in_the_order_and_at_the_times_recorded(tmp_path, key, times):
    lines = [{"prompt": prompt, key: time} for prompt, time in zip("cab", times, strict=True)]
    schedule = schedule_of(tmp_path, lines, timestamps=True)
    assert [body["prompt"] for body in schedule.bodies] == ["a", "b", "c"]
    assert key not in schedule.bodies[0]
    assert schedule.offsets([0, 1, 2]) == pytest.approx([0, 0.5, 3])
    assert schedule.offsets([0, 2]) == pytest.approx([0, 2.5])
    faster = schedule_of(tmp_path, lines, timestamps=True, rate=2.0)
    assert faster.offsets([0, 1, 2]) == pytest.approx([0, 1 / 6, 1])


@pytest.mark.parametrize("time", [None, "01/02/2026", math.nan, True, [1]])
def test_a_bad_timestamp_is_refused_with_its_line(tmp_path, time):
    with pytest.raises(OutpaceError, match="request 2"):
        schedule_of(
            tmp_path, [{"prompt": "a", "timestamp": each} for each in (0, time)], timestamps=True
        )


def test_a_trace_in_milliseconds_that_outlasts_the_time_is_refused(tmp_path):
    lines = [{"prompt": "a", "timestamp": each} for each in (0, 60_000)]
    with pytest.raises(OutpaceError) as refusal:
        schedule_of(tmp_path, lines, timestamps=True).require_time(3600)
    assert "timestamp_ms" in refusal.value.next_step


def test_an_arrival_waits_for_no_answer_and_counts_from_when_it_was_due():
    everyone = threading.Barrier(3, timeout=60)

    def complete(index, due):
        everyone.wait()
        return {"due": due, "is_early": time.perf_counter() < due}

    answers = traffic.send(complete, 3, concurrency=1, offsets=[0.0, 0.01, 0.03])
    dues = [answer["due"] - answers[0]["due"] for answer in answers.values()]
    assert dues == pytest.approx([0, 0.01, 0.03], abs=1e-6)
    assert not any(answer["is_early"] for answer in answers.values())


@pytest.mark.parametrize(("slow", "sent"), [({3}, 100), ({3, 40}, 41), ({0, 1}, 25)])
def test_a_trial_stops_once_its_percentile_must_miss_the_limit(tmp_path, slow, sent):
    allowances = schedule_of(tmp_path, ["a"], limits={"ttft_p99": 1.0, "ttft": 0.1}).allowances(100)
    answers = traffic.send(
        lambda index, due: {"first_seconds": 2.0 if index in slow else 0.5},
        100,
        1,
        None,
        allowances,
    )
    assert len(answers) == sent


@pytest.fixture
def search(tmp_path, monkeypatch):
    """Search a server that launches nothing. Each mode has its throughput and its latency.

    A third number is its latency in fresh pairs.
    """
    monkeypatch.setenv("OUTPACE_HOME", str(tmp_path / "home"))
    folder = tmp_path / "job"
    folder.mkdir()

    def run(modes, number=140):
        def load(self, variant, numbers, audit=False, seed=0, trial_deadline=None):
            speed, *latencies = modes[variant.command.environment.get("MODE", "baseline")]
            self._context.run.put(tables.MACHINE, FakeWork.machine)
            seconds = len(numbers) / 1e4 / speed * (1 + 0.001 * (seed % 2))
            return load_of([latencies[-1 if seed else 0]] * len(numbers), numbers, seconds=seconds)

        monkeypatch.setattr(ServingWork, "_load", load)
        (folder / "r.jsonl").write_text('"a"\n' * number)
        (folder / "outpace.yaml").write_text(
            "command: serve\nserving: {requests: r.jsonl, limits: {ttft_p99: 2.0}}\n"
            f"settings: {{mode: {{env: MODE, values: {list(modes)[1:]}}}}}\n"
        )
        with session_in(folder, "copy") as session:
            done = optimize(session, None, {}, {}, False, Locks())
            assert recheck(done)[1] == []
            view = View.of(done, folder)
            return view, view.headline, view.why, pages.html(view) if len(modes) > 3 else ""

    return run


def test_the_winner_is_the_fastest_that_holds_the_limit_in_fresh_runs(search):
    modes = {"baseline": (1, 1.0), "over": (4, 3.0), "lucky": (3, 1.0, 2.5), "good": (2, 1.5)}
    view, headline, why, html = search(modes)
    assert (view.outcome.choice, headline) == ({"mode": "good"}, "2.00x faster")
    fates = {trial.settings["mode"]: trial.fate for trial in view.trials}
    assert fates == {"over": "over_limit", "lucky": "over_limit", "good": "ran"}
    assert not view.outcome.findings.conflicts
    (result,) = view.outcome.measurement.limits
    assert (result.candidate.high, result.candidate.runs, result.candidate.requests) == (
        1.5,
        4,
        560,
    )
    assert any("ttft_p99 is 1.5 s (1.5 s to 1.5 s) with 95% confidence" in line for line in why)
    assert "Throughput against latency</h2>" in html and "winner in fresh runs, 95%" in html
    with open_bank() as bank:
        (entry,) = bank.entries()
        assert {record.result.fate for record in entry.load().records} == {"ran"}


def test_a_large_gain_close_to_the_limit_beats_a_small_one_far_from_it(search):
    view, *_ = search({"baseline": (1, 1.0), "small": (1.1, 1.0), "large": (3, 1.9)})
    assert view.outcome.choice == {"mode": "large"}


def test_a_slower_server_wins_if_only_it_holds_the_limit(search):
    view, headline, why, _ = search({"baseline": (1, 3.0), "over": (2, 4.0), "good": (0.8, 1.0)})
    assert (view.outcome.choice, view.outcome.speed) == ({"mode": "good"}, "slower")
    assert (headline, view.outcome.exit_code) == ("Now within the limits, 1.25x slower", 0)
    assert any("The baseline itself missed a limit" in line for line in why)


def test_a_slower_server_does_not_win_if_the_baseline_holds_the_limit_after_all(search):
    view, headline, _, _ = search({"baseline": (1, 3.0, 1.0), "slow": (0.8, 1.0)})
    assert (view.outcome.changes, headline) == ([], "No gain found")


def test_nothing_wins_if_nothing_holds_the_limit(search):
    view, _, why, _ = search({"baseline": (1, 3.0), "over": (2, 2.5)})
    assert not view.outcome.changes and any("missed a limit" in line for line in why)


def test_too_few_requests_for_a_p99_are_refused_before_any_launch(search):
    with pytest.raises(OutpaceError, match="takes 597") as refusal:
        search({"baseline": (), "other": ()}, number=12)
    assert "at least 23 requests" in refusal.value.next_step
