import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
import experts
from expert_pairs import Pair

PAIR = Pair("toy", "owner/toy", "0", "1", "python train.py", ("a/b.py:5-7", "c.py:9"), updates=1)


def figures(theirs, ours=None, low=1.1):
    optimized = {"result": "same", "speed": ours and "faster", "budget": "--time 5m"}
    optimized |= {"speedup": {"estimate": ours, "low": ours, "high": ours}, "complete": True}
    optimized |= {"trials": [], "changes": [{"kind": "patch", "name": "a_telling_name"}]}
    expert = {"speedup": {"estimate": theirs, "low": low, "high": theirs}, "before": [0.1]}
    return {"expert": expert, "optimize": optimized}


def test_the_share_is_a_ratio_of_logarithms_and_needs_a_clear_gain_of_the_experts():
    assert experts.share(figures(4, 2)) == pytest.approx(0.5)
    assert experts.share(figures(4)) == 0
    assert experts.share(figures(1.01, 2, low=0.9)) is None


@pytest.mark.parametrize(
    ("places", "rank"),
    [
        (["", "a/b.py:7 forward"], 2),
        (["c.py:9 <module>"], 1),
        (["a/b.py:8 forward", "b.py:5 forward", "c.py:10 f", "c.py:9 f"], None),
    ],
)
def test_only_the_first_three_findings_can_name_the_right_line(places, rank):
    assert experts.rank(PAIR, {"findings": [{"place": place} for place in places]}) == rank


def test_pairs_set_aside_are_reported_apart_and_without_their_changes():
    text = experts.table({PAIR: figures(4, 2), experts.SET_ASIDE[0]: figures(2, 4)})
    shown, hidden = text.split("Pairs set aside:")
    assert "a_telling_name" in shown and "mean share is 0.50" in shown
    assert "a_telling_name" not in hidden and "2.00 over 1 pairs, or 1.00 if" in hidden
    assert "All pairs: The mean share is 1.25" in hidden


def test_another_results_folder_keeps_the_timings(tmp_path):
    first, second = (experts.Setup(tmp_path, tmp_path / name, tmp_path / "t") for name in "ab")
    assert first.path(PAIR, "expert") == second.path(PAIR, "expert")
    assert first.path(PAIR, "optimize") != second.path(PAIR, "optimize")
    assert first.path(PAIR, "expert") != first.path(PAIR, "expert-allocator")


@pytest.mark.parametrize(("low", "share"), [(2.5, 0.5), (0.9, 0)])
def test_with_the_allocator_set_both_speedups_are_those_timed_with_it(low, share):
    found = figures(4, 4) | {"expert-allocator": figures(9)["expert"]}
    found["optimize"]["allocator"] = {"outpace": {"estimate": 3, "low": low, "high": 4}}
    assert experts.share(experts.allocator_figures(found)) == pytest.approx(share)
