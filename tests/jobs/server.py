"""An OpenAI-compatible server with a toy model, whose next word follows from the prompt.

Sleeps stand for work.
"""

import argparse
import itertools
import json
import random
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int)
parser.add_argument("--delay", type=float, default=0.0)
parser.add_argument("--mode", default="plain")
parser.add_argument("--no-logprobs", action="store_true")
parser.add_argument("--slots", type=int, default=1000)
parser.add_argument("--thinks", action="store_true")
args = parser.parse_args()
remembered, running = set(), []
slots = threading.Semaphore(args.slots)


def tokens(prompt, most):
    for index in range(most // 2 if args.mode == "truncating" else most):
        model = (
            "another"
            if args.mode == "swapped" or (args.mode == "overfit" and prompt == "p 6")
            else "the model"
        )
        first, second = (
            f" w{number}"
            for number in random.Random(f"{model}{prompt}{index}").sample(range(999), 2)
        )
        rivals = {first: -0.7, second: -0.701 if index == 3 else -3.0}
        chosen = second if (args.mode, index) in (("near_tie", 3), ("far_off", 4)) else first
        shift = 1e-4 * (args.mode == "crowded" and len(running) > 1)
        yield (
            chosen,
            rivals[chosen] + shift,
            [{"token": text, "logprob": value} for text, value in rivals.items()],
        )


def steps(body):
    """Yield each token's log-probabilities, with the delta that a parser makes of it.

    The first five words are the reasoning, if it thinks. With tools, the rest are an argument.
    """

    def certain(text, delta):
        rivals = [{"token": text, "logprob": 0.0}, {"token": " no", "logprob": -9.0}]
        return {"token": text, "logprob": 0.0, "top_logprobs": rivals}, delta

    def call(**function):
        return {"tool_calls": [{"index": 0, "function": function}]}

    words = (
        {"token": text, "logprob": logprob, "top_logprobs": rivals}
        for text, logprob, rivals in tokens(body["messages"][0]["content"], body["max_tokens"])
    )
    if args.thinks:
        yield certain("<think>", {})
        yield from (
            (word, {"reasoning_content": word["token"]}) for word in itertools.islice(words, 5)
        )
        yield certain("</think>", {})
    if not body.get("tools"):
        yield from ((word, {"content": word["token"]}) for word in words)
        return
    yield certain("<tool_call>", {})
    yield certain('{"name": "say", "arguments": ', call(name="say"))
    yield certain('{"text": "', call(arguments='{"text": "'))
    yield from ((word, call(arguments=word["token"])) for word in words)
    yield certain('"}}', call(arguments='"}'))
    yield certain("</tool_call>", {})


def whole_message(made):
    deltas = [delta for _, delta in made]
    functions = [delta["tool_calls"][0]["function"] for delta in deltas if "tool_calls" in delta]
    function = {
        key: "".join(each.get(key, "") for each in functions) for key in ("name", "arguments")
    }
    reasoning = "".join(delta.get("reasoning_content", "") for delta in deltas).strip()
    return {
        "message": {"reasoning_content": reasoning, "tool_calls": [{"function": function}]},
        "logprobs": {"content": [token for token, _ in made]},
        "finish_reason": "tool_calls",
    }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if body.get("tools") and body.get("logprobs") and body["stream"]:  # as llama.cpp does
            self.send_error(400, "logprobs is not supported with tools + stream")
            return
        prompt = body["messages"][0]["content"]
        self.send_response(200)
        self.send_header(
            "Content-Type", "text/event-stream" if body["stream"] else "application/json"
        )
        self.end_headers()
        if not body["stream"]:
            self.wfile.write(json.dumps({"choices": [whole_message(list(steps(body)))]}).encode())
            return
        with slots:
            self.stream(prompt, body)

    def stream(self, prompt, body):
        running.append(prompt)
        for token, delta in steps(body):
            time.sleep(0 if args.mode == "caching" and prompt in remembered else args.delay)
            choice = {"delta": delta}
            if body.get("logprobs") and not args.no_logprobs:
                choice["logprobs"] = {"content": [token]}
            self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
        remembered.add(prompt)
        running.remove(prompt)
        finish = {"finish_reason": "tool_calls" if body.get("tools") else "length"}
        self.wfile.write(f"data: {json.dumps({'choices': [finish]})}\n\ndata: [DONE]\n\n".encode())


ThreadingHTTPServer.request_queue_size = 64
ThreadingHTTPServer(("127.0.0.1", args.port), Handler).serve_forever()
