"""An OpenAI-compatible server with a toy model, whose next word follows from the prompt.

Sleeps stand for work.
"""

import argparse
import json
import random
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int)
parser.add_argument("--delay", type=float, default=0.0)
parser.add_argument("--mode", default="plain")
parser.add_argument("--no-logprobs", action="store_true")
args = parser.parse_args()
remembered, running = set(), []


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


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = body["messages"][0]["content"]
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        running.append(prompt)
        for text, logprob, rivals in tokens(prompt, body["max_tokens"]):
            time.sleep(0 if args.mode == "caching" and prompt in remembered else args.delay)
            choice = {"delta": {"content": text}}
            if body.get("logprobs") and not args.no_logprobs:
                choice["logprobs"] = {
                    "content": [{"token": text, "logprob": logprob, "top_logprobs": rivals}]
                }
            self.wfile.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())
        remembered.add(prompt)
        running.remove(prompt)
        self.wfile.write(b'data: {"choices": [{"finish_reason": "length"}]}\n\ndata: [DONE]\n\n')


ThreadingHTTPServer.request_queue_size = 64
ThreadingHTTPServer(("127.0.0.1", args.port), Handler).serve_forever()
