"""A scripted language model behind real OpenAI and Anthropic endpoints, on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def patch(title, old, new, file="tiny.py"):
    return (
        f"TITLE: {title}\nWHY: It waits less.\nFILE: {file}\n"
        f"<<<<<<< SEARCH\n{old}\n=======\n{new}\n>>>>>>> REPLACE"
    )


class Scripted(ThreadingHTTPServer):
    """A server whose `script` maps the first word of a prompt to its answers.

    An answer is text, an HTTP status, bytes, or seconds to hang. In place of a list of answers,
    the script may hold a function from the prompt to an answer.
    """

    daemon_threads = True

    def __init__(self, script):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script, self.prompts, self.keys = script, [], set()
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        super().__exit__(*details)

    def asked(self, word):
        return [prompt for prompt in self.prompts if prompt.startswith(word)]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = request["messages"][-1]["content"]
        prompt = prompt if isinstance(prompt, str) else prompt[0]["text"]
        self.server.prompts.append(prompt)
        self.server.keys.add(self.headers["x-api-key"] or self.headers["Authorization"])
        answers = self.server.script.get(prompt.split()[0])
        answer = answers(prompt) if callable(answers) else answers.pop(0) if answers else "NONE"
        if isinstance(answer, float):
            time.sleep(answer)
        elif isinstance(answer, int):
            self.send(answer, json.dumps({"error": {"message": f"status {answer}"}}).encode())
        else:
            self.send(
                200,
                answer
                if isinstance(answer, bytes)
                else json.dumps(self.body(request, answer)).encode(),
            )

    def body(self, request, text):
        common = {"id": "1", "model": request["model"]}
        if "/messages" in self.path:
            message = {
                "type": "message",
                "role": "assistant",
                "content": [{"type": "text", "text": text}],
            }
            return (
                common
                | message
                | {"stop_reason": "end_turn", "usage": {"input_tokens": 900, "output_tokens": 100}}
            )
        choice = {
            "index": 0,
            "finish_reason": "stop",
            "message": {"role": "assistant", "content": text},
        }
        usage = {"prompt_tokens": 900, "completion_tokens": 100, "total_tokens": 1000}
        return common | {
            "object": "chat.completion",
            "created": 1,
            "choices": [choice],
            "usage": usage,
        }

    def send(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
