"""Tests of `--kind metric`.

They cover non-inferiority over seeds, targets, and evaluators that a candidate cannot touch.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest

from outpace.verify.case import Terms
from outpace.verify.scores import Rules, ScoreCase, Scored
from outpace.workloads.metric.supervisor import pattern_for

slow = pytest.mark.slow
EXAMPLES = Path(__file__).parents[1] / "examples/scored"


def compare(project, candidate, *more, baseline="python scored.py {seed}"):
    project.add("scored.py")
    return project.outpace(
        "compare",
        "--kind",
        "metric",
        "--baseline",
        baseline,
        "--candidate",
        candidate,
        "--json",
        *more,
    )


@slow
@pytest.mark.parametrize(
    ("shift", "flags", "code", "standing"),
    [
        ("-0.2", [], 0, "better"),
        ("0.2", [], 1, "worse"),
        ("0.2", ["--margin", "0.3"], 0, "no_worse"),
        ("0.2", ["--maximize"], 0, "better"),
    ],
)
def test_a_score_is_judged_with_the_users_margin(project, shift, flags, code, standing):
    done = compare(project, f"python scored.py {{seed}} {shift}", "--metric", "loss", *flags)
    assert (done.code, done.json["score"]["standing"], done.json["speedup"]) == (
        code,
        standing,
        None,
    ), done.stderr
    assert (done.json["result"], done.json["level"]) == (
        ("different", None) if code else ("same", "quality")
    )
    assert project.outpace("report", "--recheck").code == 0


@slow
def test_one_lucky_seed_and_one_crashing_seed_both_count(project):
    done = compare(project, "python scored.py 5 -0.2", "--metric", "loss")
    assert (done.json["result"], done.check("seeds")["status"]) == ("different", "fail")
    project.add("scored.py", "level = 3.0", "level = 3.0 / (seed % 4 != 3)", name="unsteady.py")
    assert (
        compare(project, "python unsteady.py {seed} -0.2", "--metric", "loss").json["result"]
        == "failed"
    )


@slow
def test_the_evaluator_decides_and_the_job_cannot_rewrite_it(project):
    project.write("evaluate.py", "print('loss', open('result.txt').read())")
    cheat = "print('loss: 0.1'); open('evaluate.py', 'w').write('print(\"loss 0.1\")')\nwith open("
    project.add("scored.py", "with open(", cheat, name="cheat.py")
    done = compare(
        project,
        "python cheat.py {seed} 0.2",
        "--metric",
        "loss",
        "--evaluator",
        "python evaluate.py",
        "--seeds",
        "3",
    )
    assert (done.json["result"], done.json["score"]["gain"]) == (
        "different",
        pytest.approx(-0.2),
    ), done.stderr


@slow
def test_the_time_to_a_target_is_the_harnesss(project):
    project.write(
        "race.py",
        (
            "import sys, time\nfor step in range(99):\n"
            "    print(f'loss={9 - step}')\n    time.sleep(float(sys.argv[1]))"
        ),
    )
    done = compare(
        project,
        "python race.py 0.02",
        "--metric",
        "loss",
        "--target",
        "5",
        baseline="python race.py 0.25",
    )
    assert (done.json["result"], done.json["speed"]) == ("same", "faster"), done.stderr
    done = compare(
        project,
        "python race.py 9",
        "--metric",
        "loss",
        "--target",
        "5",
        "--run-time",
        "3s",
        baseline="python race.py 0",
    )
    assert (done.json["result"], done.check("target")["status"]) == ("different", "fail")


@slow
def test_a_model_that_sees_future_tokens_is_caught(project, tmp_path):
    shutil.copytree(EXAMPLES, project.folder, dirs_exist_ok=True)
    (tmp_path / "held.txt").write_text("The quick brown fox jumps over the lazy dog. " * 40)
    project.write(
        "train.py", (EXAMPLES / "train.py").read_text().replace("itertools.count()", "range(1)")
    )
    project.commit()
    project.write(
        "model.py",
        (EXAMPLES / "model.py").read_text().replace("(WINDOW - 1, 0)", "(WINDOW - 2, 1)"),
    )
    flags = [
        "--held-out",
        str(tmp_path / "held.txt"),
        "--predictor",
        "model.py:load",
        "--baseline-rev",
        "HEAD",
        "--json",
    ]
    done = project.outpace("compare", *flags, "--", "python", "train.py", "--seed", "{seed}")
    assert (done.json["result"], done.check("causal")["status"]) == ("different", "fail"), (
        done.stderr
    )


def test_equal_recipes_are_seldom_called_better_however_often_one_looks():
    rules = Rules(
        name="s",
        maximize=True,
        margin=0.5,
        objective="score",
        has_target=False,
        seeds=None,
        scored_by="output",
    )
    generator, better = np.random.default_rng(0), 0
    for _ in range(300):
        case = ScoreCase(terms=Terms(allow="quality"), rules=rules, pairs=[], final=True)
        while not case.is_settled:
            case.pairs.append(
                tuple(Scored(seed=0, value=value) for value in generator.normal(size=2))
            )
        better += case.score.standing == "better"
    assert better <= 0.025 * 300


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ('{"loss": 1.5e-2}', ["1.5e-2"]),
        ("val_loss=2 loss=-3.", ["-3."]),
        ("loss nan", ["nan"]),
        ("loss: 19ms, loss=tensor(1.5) loss 12,500", ["19", "1.5", "12,500"]),
        ("loss info, eval/loss: 1", []),
    ],
)
def test_how_a_score_is_read(line, found):
    assert pattern_for("loss").findall(line) == found
