"""`--kind serving`, against a toy server and a real one."""

import json

import pytest
import small_model

from outpace.errors import OutpaceError
from outpace.verify.answers import Rescored, key_of, relation
from outpace.verify.replies import Answer
from outpace.workloads.serving import requests

slow = pytest.mark.slow
SERVER = "python server.py --port {port}"


def ask_for(project, prompts, tokens=8):
    bodies = [
        {"messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}
        for prompt in prompts
    ]
    project.write("r.jsonl", "".join(json.dumps(body) + "\n" for body in bodies))


def compare(project, baseline, candidate, *more):
    project.add("server.py")
    ask_for(project, [f"p {number}" for number in range(9)])
    words = [
        "--baseline",
        f"{SERVER} {baseline}",
        "--candidate",
        f"{SERVER} {candidate}",
        "--requests",
        "r.jsonl",
    ]
    return project.outpace("compare", "--kind", "serving", *words, "--json", *more)


@slow
@pytest.mark.parametrize(
    ("both", "mode", "more", "result", "check"),
    [
        ("", "near_tie", [], "same", None),
        ("", "far_off", [], "different", "answers"),
        ("--no-logprobs", "swapped", [], "different", "answers"),
        ("--no-logprobs", "truncating", [], "different", "answers"),
        ("--delay 0.01", "crowded", ["--batch-invariant"], "different", "batch_invariance"),
        ("--delay 0.05", "plain", ["--limit", "tpot=10ms"], "failed", "limits"),
    ],
)
def test_answers_are_judged(project, both, mode, more, result, check):
    done = compare(project, both, f"{both} --mode {mode}", "--checks-only", *more)
    assert done.json["result"] == result, done.json.get("summary", done.stderr)
    assert [found["name"] for found in done.json["checks"] if found["status"] == "fail"] == [
        check
    ] * bool(check)


@slow
def test_a_search_finds_the_gain_and_held_back_prompts_catch_a_wrong_one(project):
    project.add("server.py", "time.sleep(0 if", 'time.sleep(0 if args.mode == "overfit" or')
    ask_for(project, [f"p {number}" for number in range(9)])
    assert 6 in requests.held_back(9)
    settings = (
        "  delay: {flag: --delay, current: 0.3, values: [0.04]}\n"
        "  mode: {flag: --mode, values: [overfit]}\n"
    )
    project.write(
        "outpace.yaml",
        f"command: {SERVER} --delay 0.3\nserving: {{requests: r.jsonl}}\nsettings:\n{settings}",
    )
    done = project.outpace("optimize", "--json")
    assert (done.json["speed"], [change["name"] for change in done.json["changes"]]) == (
        "faster",
        ["delay"],
    ), done.stderr
    assert any(trial["detail"].startswith("held_back") for trial in done.json["trials"])
    assert project.outpace("report", "--recheck").code == 0 and not project.processes()


@slow
@pytest.mark.parametrize(("mode", "result"), [("near_tie", "same"), ("far_off", "different")])
def test_replies_with_reasoning_and_tool_calls_are_judged(project, mode, result):
    project.add("server.py")
    tools = {"tools": [{"type": "function", "function": {"name": "say"}}]}
    bodies = [
        {"messages": [{"role": "user", "content": f"p {number}"}], "max_tokens": 8} | more
        for number, more in enumerate([tools, {}, tools, {}])
    ]
    project.write("r.jsonl", "".join(json.dumps(body) + "\n" for body in bodies))
    sides = ["--baseline", f"{SERVER} --thinks", "--candidate", f"{SERVER} --thinks --mode {mode}"]
    done = project.outpace("compare", *sides, "--requests", "r.jsonl", "--checks-only", "--json")
    assert done.json["result"] == result, done.json.get("summary", done.stderr)
    expected = "4 up to a near-tie" if result == "same" else "4 of 4 answers differ"
    assert expected in done.check("answers")["detail"]
    assert result == "same" or "prefers by 2.30" in done.check("answers")["detail"]


@slow
def test_a_recorded_burst_waits_in_the_servers_queue(project):
    """With one slot, the last of six requests waits for five answers of 0.16 s each, or longer."""
    project.add("server.py")
    lines = [
        {
            "timestamp": "2026-03-01T12:00:00Z",
            "messages": [{"role": "user", "content": f"p {n}"}],
            "max_tokens": 8,
        }
        for n in range(6)
    ]
    project.write("r.jsonl", "".join(json.dumps(line) + "\n" for line in lines))
    sides = ["--baseline", SERVER, "--candidate", f"{SERVER} --slots 1 --delay 0.02"]
    load = [
        "--requests",
        "r.jsonl",
        "--timestamps",
        "--concurrency",
        "1",
        "--limit",
        "p90_ttft=0.4s",
    ]
    done = project.outpace("compare", *sides, *load, "--checks-only", "--json")
    assert (done.code, done.check("limits")["status"]) == (1, "fail"), done.stderr
    assert done.check("limits")["detail"].startswith("ttft_p90 is")


@slow
def test_a_cache_of_whole_answers_gains_nothing(project):
    done = compare(project, "--delay 0.03", "--delay 0.06 --mode caching")
    assert (done.json["result"], done.json["speed"]) == ("same", "slower")


@slow
def test_a_real_server_with_other_weights_is_different(project, tmp_path):
    real = small_model.saved_to(tmp_path / "real")
    other = small_model.saved_to(tmp_path / "other", noise=0.15)
    ask_for(
        project, ["Name three rivers.", "Why is the sky blue?", "How do I boil an egg?"], tokens=10
    )
    ours, theirs = (
        f"transformers serve {name} --dtype float32 --host 127.0.0.1 --port {{port}}"
        for name in (real, other)
    )
    words = [
        "--baseline",
        ours,
        "--candidate",
        theirs,
        "--requests",
        "r.jsonl",
        "--checks-only",
        "--json",
    ]
    done = project.outpace("compare", "--kind", "serving", *words)
    assert done.json["result"] == "different", done.stderr
    assert "which the model prefers by" in done.check("answers")["detail"]


@pytest.mark.parametrize(
    ("logprobs", "expected"),
    [
        ([-1, -1.004, -1, -9], "near_tie"),
        ([-1, -2, -1, -9], "wrong"),
        ([-1, -1.004, -4, -9], "wrong"),
    ],
)
def test_rescoring_wants_a_near_tie_and_a_greedy_rest(logprobs, expected):
    ours, theirs = (Answer(request=0, text=text, finish="length") for text in ("a b c", "a x y"))
    best = [-1.0] * 4
    rescored = {
        key_of(ours): Rescored(tokens=[1, 2, 3], logprobs=[-1, -1, -1, -9], best=best),
        key_of(theirs): Rescored(tokens=[1, 8, 9], logprobs=logprobs, best=best),
    }
    assert relation(ours, theirs, rescored, 0.01)[0] == expected


@pytest.mark.parametrize(
    "text", ["", "{", '{"input": "x"}', "[1]", '{"prompt": "x", "max_tokens": NaN}', "[" * 100_000]
)
def test_a_bad_request_file_is_refused(tmp_path, text):
    (tmp_path / "r.jsonl").write_text(text)
    with pytest.raises(OutpaceError):
        requests.read(tmp_path / "r.jsonl")
