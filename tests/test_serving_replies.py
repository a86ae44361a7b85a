"""Near-ties in replies whose tokens spell more than their text: reasoning and tool calls."""

import json

import pytest

from outpace.probe.programs import rescoring
from outpace.verify.answers import logprob_gaps, relation
from outpace.verify.replies import Answer, Part, Token
from outpace.workloads.serving.client import Reply

THOUGHT = ["<think>", "\n", "I", " add", " them", "\n", "</think>", "\n\n", "It", " is", " four"]
CALL = [
    "<tool_call>",
    '{"name": "',
    "call",
    '", "arguments": ',
    '{"',
    "x",
    '": ',
    "4",
    "}}",
    "</tool_call>",
]


def answer(parts, spelt=(), rival=None, finish="stop"):
    """Return an answer. `rival` gives one token's index, a rival's text, and the margin to it."""
    tokens = [Token(text=text, logprob=-1, rivals={text: -1, "§": -9}) for text in spelt]
    if rival:
        tokens[rival[0]].rivals[rival[1]] = -1 - rival[2]
    found = [Part(kind=kind, text=text) for kind, text in parts]
    is_plain = [part.kind for part in found] == ["content"]
    text = "".join(part.text for part in found)
    return Answer(
        request=0,
        text=text,
        parts=[] if is_plain else found,
        tokens=tokens,
        finish=finish,
        token_count=9,
    )


def thought(reasoning="I add them", content="It is four"):
    return [("reasoning", reasoning), ("content", content)]


def call(name="call", arguments='{"x": 4}'):
    return [("tool", name), ("arguments", arguments)]


@pytest.mark.parametrize(("margin", "expected"), [(0.01, "near_tie"), (2.0, "wrong")])
@pytest.mark.parametrize(
    ("ours", "spelt", "theirs", "index", "rival"),
    [
        pytest.param(thought(), THOUGHT, thought("I sum both"), 3, " sum", id="in the reasoning"),
        pytest.param(thought(), THOUGHT, thought(content="It is 4"), 10, " 4", id="in the content"),
        pytest.param(thought(), THOUGHT, thought("I add"), 4, "</think>", id="shorter reasoning"),
        pytest.param(thought(), THOUGHT, thought("I add them up"), 5, " up", id="longer reasoning"),
        pytest.param(thought(), THOUGHT, [("content", "Four")], 0, "Four", id="no reasoning"),
        pytest.param(
            thought(), THOUGHT, thought()[:1] + call(), 8, "<tool_call>", id="a call for content"
        ),
        pytest.param(call(), CALL, call("ask"), 2, "ask", id="another tool"),
        pytest.param(call(), CALL, call(arguments='{"x": 5}'), 7, "5", id="another argument"),
        pytest.param(call(), CALL, [("content", "Four")], 0, "Four", id="content for a call"),
        pytest.param(call(), [*CALL, "<|end|>"], call() * 2, 10, "<tool_call>", id="a second call"),
        pytest.param(call() * 2, CALL * 2, call(), 10, "<|end|>", id="no second call"),
        pytest.param(
            [("content", "It is four")],
            THOUGHT,
            [("content", "It was")],
            9,
            " was",
            id="unsent reasoning",
        ),
        pytest.param(
            [("content", "a cat")],
            ["a", " ca", "t"],
            [("content", "a car")],
            1,
            " car",
            id="a longer token",
        ),
    ],
)
def test_the_margin_is_read_at_the_token_where_the_replies_part(
    ours, spelt, theirs, index, rival, margin, expected
):
    baseline = answer(ours, spelt, (index, rival, margin))
    found, detail = relation(baseline, answer(theirs), {}, 0.3)
    assert found == expected
    assert expected == "near_tie" or detail.endswith("by 2.00 in log-probability")


def test_a_near_tie_elsewhere_excuses_nothing():
    baseline = answer(thought(), THOUGHT, (3, " 4", 0.01))
    assert relation(baseline, answer(thought(content="It is 4")), {}, 0.3)[0] == "wrong"
    baseline = answer(thought(), THOUGHT, (10, " 4", 0.01))
    lying = answer(thought("I guess", "It is 4"), [*THOUGHT[:10], " 4"])
    assert relation(baseline, lying, {}, 0.3)[0] == "wrong"


@pytest.mark.parametrize(("margin", "expected"), [(0.01, "near_tie"), (2.0, "wrong")])
def test_arguments_that_the_server_rewrote_are_compared_by_their_tokens(margin, expected):
    spelt = ["<function=", "call", ">", "<parameter=x>", "4", "</function>"]
    baseline = answer(call(), spelt, (4, "5", margin))
    candidate = answer(call(arguments='{"x": 5}'), [*spelt[:4], "5", spelt[5]])
    assert relation(baseline, candidate, {}, 0.3)[0] == expected


def test_reasoning_that_turns_up_as_content_is_wrong():
    leaked = answer([("content", "I add themIt is four")])
    found, detail = relation(answer(thought(), THOUGHT), leaked, {}, 0.3)
    assert found == "wrong" and "not as reasoning" in detail


def test_the_spacing_that_parsers_differ_on_does_not_count():
    ours = answer([("reasoning", "\nHm\n"), *call(arguments='{"x": 4}')])
    assert (
        relation(ours, answer([("reasoning", "Hm"), *call(arguments='{"x":4}')]), {}, 0)[0]
        == "same"
    )


def test_a_shorter_last_token_is_a_near_tie_and_a_missing_one_is_not():
    ours = answer([("content", "a cat")], ["a", " cat"], (1, " ca", 0.01), "length")
    shorter = answer([("content", "a ca")], finish="length")
    assert relation(ours, shorter, {}, 0.3)[0] == "near_tie"
    assert relation(ours, shorter, {}, 0.3, rules=3) == (
        "wrong",
        "is cut off after 4 of 5 characters",
    )
    assert relation(ours, answer([("content", "a")], finish="length"), {}, 0.3)[0] == "wrong"


@pytest.mark.parametrize(
    ("margin", "expected"), [(0.01, "near_tie"), (2.0, "wrong"), (-2.0, "wrong")]
)
def test_an_end_without_log_probabilities_is_judged_by_the_candidates(margin, expected):
    longer = answer([("content", "Yes sir")], ["Yes", " sir"], (1, "<|end|>", margin))
    assert relation(answer([("content", "Yes")], ["Yes"]), longer, {}, 0.3)[0] == expected


def received(*choices):
    reply = Reply()
    for choice in choices:
        reply.add({"choices": [choice]})
    return Answer(request=0, **reply.fields())


def test_calls_that_stream_in_turns_are_put_together_by_their_index():
    pieces = [
        (0, "name", "f"),
        (1, "name", "g"),
        (1, "arguments", "{}"),
        (0, "arguments", '{"a"'),
        (0, "arguments", ": 1}"),
    ]
    streamed = received(
        {"delta": {"reasoning": "Hm"}},
        {"delta": {"content": "\n\n"}},
        *(
            {"delta": {"tool_calls": [{"index": index, "function": {key: text}}]}}
            for index, key, text in pieces
        ),
    )
    calls = [
        {"function": {"name": "f", "arguments": {"a": 1}}},
        {"function": {"name": "g", "arguments": "{}"}},
    ]
    whole = received({"message": {"reasoning_content": "Hm", "tool_calls": calls}})
    assert [part.text for part in streamed.parts] == ["Hm", "f", '{"a": 1}', "g", "{}"]
    assert streamed.says_the_same_as(whole)


def test_drafted_tokens_without_log_probabilities_keep_the_others_in_line():
    def chunk(logprob):
        scored = {"content": [{"token": " ha", "logprob": logprob}]} if logprob else None
        return {"text": " ha", "logprobs": scored}

    ours, theirs = (received(*map(chunk, side)) for side in ([-1, -2, -3], [-1, None, -3]))
    assert logprob_gaps(ours, theirs) == [0, 0]
    assert received(chunk(None)).tokens == []


class Template:
    """Stands in for a tokenizer whose template writes reasoning and calls between tags."""

    def __init__(self, keeps_reasoning=True):
        self.keeps_reasoning = keeps_reasoning

    def apply_chat_template(self, messages, tools, add_generation_prompt, tokenize):
        text = f"{len(tools)} tools<user>{messages[0]['content']}<end><assistant>"
        for reply in messages[1:]:
            text += f"<think>{reply['reasoning_content']}</think>" * self.keeps_reasoning
            text += reply["content"]
            text += "".join(
                f"<call>{json.dumps(each['function'])}</call>"
                for each in reply.get("tool_calls", [])
            )
            text += "<end>\n"
        return text


@pytest.mark.parametrize(
    ("template", "parts", "finish", "expected"),
    [
        (Template(), thought(), "stop", "<think>I add them</think>It is four"),
        (Template(), thought()[:1], "length", "<think>I add them"),
        (
            Template(),
            thought()[:1] + call(),
            "tool_calls",
            '<think>I add them</think><call>{"name": "call", "arguments": {"x": 4}}</call>',
        ),
        (Template(keeps_reasoning=False), thought(), "stop", None),
    ],
)
def test_the_scorer_reads_a_reply_as_the_model_wrote_it(template, parts, finish, expected):
    body = {"messages": [{"role": "user", "content": "2+2"}], "tools": [{}]}
    sent = [{"kind": kind, "text": text} for kind, text in parts]
    assert rescoring.as_written(template, body, sent, finish, ["<end>"]) == expected
