"""Comparing what an inference script writes and prints."""

import json

import numpy as np
import pytest

from outpace.verify.inference import texts
from outpace.verify.inference.case import Scale, Times, speedup_of
from outpace.verify.precision import FULL_PRECISION
from outpace.workloads.inference import records
from outpace.workloads.inference.plan import Slice

FLOOR = 1e-4


def status(found):
    return "fail" if found.problem else "unchecked" if found.doubt else "pass"


def in_a_file(ours, theirs, moved=None):
    return status(texts.compare_files((ours, moved or ours, theirs), FULL_PRECISION, FLOOR))


def printed(ours, theirs, moved=None, at_start=0):
    found, absent = texts.compare_logs(
        (ours, moved or ours, theirs), FULL_PRECISION, FLOOR, at_start
    )
    return "absent" if absent else status(found)


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ("a,0.51234567\nb,0.25", "a,0.51234571\nb,0.25000003", "pass"),
        ("a,0.51234567\nb,0.25", "b,0.25\na,0.51234567", "fail"),
        ("a,0.51234567", "a,0.51334567", "fail"),
        ("label 1", "label 2", "fail"),
        ("id 100000001", "id 100000002", "fail"),
        ("id 12345678901234567890", "id 12345678901234567891", "fail"),
        ("a\nb", "a\nb\nc", "fail"),
        ("a b", "a  b", "fail"),
        ("score 0.5", "score nan", "fail"),
        ("accuracy 0.91", "accuracy 0.92", "fail"),
        ('{"score": 0.5, "latency_ms": 12}', '{"score": 0.5, "latency_ms": 3}', "pass"),
        ('{"score": 0.5, "latency_ms": 12}', '{"score": 0.7, "latency_ms": 12}', "fail"),
        ("2026-01-01 10:00:01 a", "2026-01-02 11:30:59 a", "pass"),
        ("00:00:01,000 --> 00:00:02,000", "00:00:01,000 --> 00:00:04,000", "fail"),
        (
            "It was a good time,0.91\nIt took 3 s,0.2",
            "It was a good time,0.11\nIt took 3 s,0.2",
            "fail",
        ),
        ('{"text": "no time", "score": 0.91}', '{"text": "no time", "score": 0.11}', "fail"),
    ],
)
def test_a_files_text_is_exact_but_for_rounding_and_times(ours, theirs, expected):
    assert in_a_file(ours, theirs) == expected


def test_last_digits_may_change_only_as_often_as_rounding_explains():
    generator = np.random.default_rng(0)
    values = generator.uniform(0.1, 1, 2000)

    def written(error, shift=0.0):
        moved = values * (1 + error * generator.standard_normal(len(values))) + shift
        return "\n".join(f"{value:.3f}" for value in moved)

    assert written(2e-5) != written(0)
    assert in_a_file(written(0), written(2e-5), written(2e-5)) == "pass"
    assert in_a_file(written(0), written(0, 5e-4), written(2e-5)) == "fail"


def test_a_vectors_small_entries_get_the_tolerance_of_its_others():
    generator = np.random.default_rng(0)
    values = generator.standard_normal((5, 400))

    def written(error):
        return json.dumps((values + error * generator.standard_normal(values.shape)).tolist())

    assert in_a_file(written(0), written(2e-6), written(4e-6)) == "pass"
    assert in_a_file(written(0), written(1e-3), written(4e-6)) == "fail"


def test_numbers_that_change_from_run_to_run_prove_nothing():
    ours, moved, theirs = (
        "\n".join(map(str, np.random.default_rng(seed).standard_normal(50))) for seed in range(3)
    )
    assert in_a_file(ours, theirs, moved) == "unchecked"


def test_a_label_that_flips_in_the_perturbed_run_may_flip():
    lines = [f"{number},cat" for number in range(20)]

    def flipped(*rows):
        return "\n".join(f"{n},dog" if n in rows else line for n, line in enumerate(lines))

    assert in_a_file(flipped(), flipped(3), flipped(3)) == "pass"
    assert in_a_file(flipped(), flipped(4), flipped(3)) == "unchecked"
    assert in_a_file(flipped(), flipped(4, 5, 6), flipped(3)) == "fail"


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ("batch 1/2\nbatch 2/2\naccuracy 0.5", "batch 1/1\naccuracy 0.5", "pass"),
        ("batch 1/2\nbatch 2/2\naccuracy 0.5", "batch 1/1\naccuracy 0.7", "fail"),
        ("batch 0/32\naccuracy 0.5", "batch 0/8\naccuracy 0.5", "pass"),
        ("[1/2] good -> yes\n[2/2] bad -> no", "[1/2] good -> no\n[2/2] bad -> yes", "absent"),
        ("1/3 yes\n2/3 yes\n3/3 no", "1/3 yes\n2/3 no\n3/3 no", "fail"),
        ("correct 45/50", "correct 45/48", "fail"),
        ("correct 45/50", "correct 44/50", "fail"),
        ("f1 0.75 in 3.2s (10.1 texts/s)", "f1 0.75 in 1.1s (30.9 texts/s)", "pass"),
        ("f1 0.75 in 3.2s", "f1 0.65 in 3.2s", "fail"),
        ("one\ntwo", "two\none", "fail"),
        ("one\ntwo", "one\nusing a cache\ntwo", "pass"),
        ("one\ntwo", "one\ntoo", "absent"),
        ("x\nx", "x", "fail"),
        ("tensor([ 0.5000, -0.2500], grad_fn=<AddBackward0>)", "tensor([0.5000, -0.2500])", "pass"),
        ("the next step in 1990\nend", "other words\nend", "absent"),
    ],
)
def test_printed_results_count_and_progress_does_not(ours, theirs, expected):
    assert printed(ours, theirs) == expected


def test_what_is_printed_before_the_model_runs_is_no_result():
    assert printed("fast=False\nscore 1", "fast=True\nscore 1", at_start=1) == "pass"
    assert printed("fast=False\nscore 1", "fast=True\nscore 1") == "absent"


def test_a_duration_without_a_name_is_known_by_the_slowed_clock():
    assert printed("f1 0.75 3.52", "f1 0.75 1.20", moved="f1 0.75 0.49") == "pass"
    assert printed("f1 0.75 3.52", "f1 0.65 1.20", moved="f1 0.75 0.49") == "fail"


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_a_slice_keeps_the_header_whole_rows_and_the_longest(tmp_path, end):
    rows = [f'{number},"é{end}second line"' for number in range(100)]
    rows[37] = "37," + "long " * 50
    table = tmp_path / "table.csv"
    table.write_bytes(end.join(["\ufeffid,text", *rows, ""]).encode())
    vocabulary = tmp_path / "vocab.txt"
    vocabulary.write_text("word\n" * 1000)
    files, total = records.data_files([str(table), str(vocabulary)])
    assert (files, total) == ([str(table)], 101)
    for how, numbers in [("longest", [0, 25, 37, 50, 75]), ("blocks", [0, 1, 50, 51])]:
        part = dict(Slice(files=files, records=4, how=how, block=2))
        with open(records.write_slices(part, tmp_path)[str(table)], "rb") as file:
            expected = ["\ufeffid,text", *(rows[number] for number in numbers), ""]
            assert file.read() == end.join(expected).encode()


def test_start_up_weighs_as_it_does_in_the_whole_job():
    ours = Times(seconds=20, startup_seconds=10)
    faster = Times(seconds=15, startup_seconds=10)
    assert speedup_of(ours, faster, None) == speedup_of(ours, faster, Scale(work=1)) == 20 / 15
    assert speedup_of(ours, faster, Scale(work=100)) == 1010 / 510
    assert speedup_of(ours, faster, Scale(work=100, startup_seconds=500)) == 1510 / 1010
    works_up_front = Times(seconds=20, startup_seconds=15)
    assert speedup_of(ours, works_up_front, Scale(work=100)) == 1
    starts_sooner = Times(seconds=11, startup_seconds=1)
    assert speedup_of(ours, starts_sooner, None) == 20 / 11
    assert speedup_of(ours, starts_sooner, Scale(work=1)) == 1
