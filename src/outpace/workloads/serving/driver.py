"""Starts the server, waits until it answers, and sends it the harness's requests.

This program runs in the trial's sandbox.
"""

import contextlib
import http.client
import itertools
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from outpace.probe.programs import service
from outpace.workloads import supervising
from outpace.workloads.serving import client

Body = dict[str, Any]

_UNREACHABLE = (OSError, http.client.HTTPException)
_WARM_TOKENS = 8
_MOST_FAILURES = 10
_STARTING = (425, 429, 502, 503)


class Driver:
    link: Any
    _only_chats: bool
    _model: str

    def usage(self) -> dict[str, Any]:
        """Return what the server prints for `--help`."""
        server = supervising.start(
            {"port": 0}, ["--help"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            return {"text": server.communicate(timeout=120)[0].decode(errors="replace")}
        return {"text": ""}

    def start(self, example: Body, names: list[str], concurrency: int) -> dict[str, Any]:
        """Start the server and warm it up. Return its start-up time and the machine.

        The warm-up has prompts of its own, so that no prefix cache holds the user's.
        """
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._key = (
            sys.argv[sys.argv.index("--api-key") + 1] if "--api-key" in sys.argv[:-1] else None
        )
        self._named = example.get("model")
        self._gives_logprobs = True
        machine = supervising.machine()
        started = time.perf_counter()
        self._server = supervising.start({"port": self._port})
        prompts = [f"{number * 7919}: count on from here." for number in range(concurrency + 1)]
        bodies = [
            {"messages": [{"role": "user", "content": p}]}
            if "messages" in example
            else {"prompt": p}
            for p in prompts
        ]
        first, *others = ({**body, "max_tokens": _WARM_TOKENS, "temperature": 0} for body in bodies)
        warms_up = self._wait_for_answer(first, names)
        # The server may know only the user's own prompts.
        if not warms_up and not self._wait_for_answer(example, names):
            sys.exit(f"RequestError: the server does not answer: {self._last_error}")
        seconds = time.perf_counter() - started
        self.load(others if warms_up else [], concurrency, False)
        return {"seconds": seconds, "machine": machine}

    def _wait_for_answer(self, body: Body, names: list[str]) -> bool:
        """Return whether the server answers this request. Wait for as long as it is starting."""
        failures = 0
        while failures < _MOST_FAILURES:
            self._require_server()
            try:
                self._find_model_and_endpoint(body, names)
            except (client.RequestRefused, ValueError, *_UNREACHABLE) as error:
                self._last_error = error
                is_starting = (
                    isinstance(error, ConnectionRefusedError)
                    or getattr(error, "status", 0) in _STARTING
                )
                if not is_starting:
                    failures += 1
                time.sleep(0.1)
            else:
                return True
        return False

    def _find_model_and_endpoint(self, body: Body, names: list[str]) -> None:
        """Find the model's name, if the requests give none, and whether a bare prompt is taken."""
        listed = []
        with contextlib.suppress(ValueError, KeyError, TypeError):
            listed = [entry["id"] for entry in client.get(self._port, "/v1/models")["data"]]
        own = [word for word in sys.argv[1:] if word in listed]
        if "model" in body:
            models = [body["model"]]
        elif self._named:
            models = [self._named]
        else:
            models = [*own, *names, *listed[:1], "default"]
        refusals = []
        for self._only_chats, self._model in itertools.product((False, True), models):
            try:
                self._complete(body, False)
            except client.RequestRefused as error:
                refusals.append(error)
            else:
                return
        raise refusals[0]

    def _complete(self, body: Body, logprobs: bool) -> dict[str, Any]:
        body = {"model": self._model, **body}
        if self._only_chats and "prompt" in body:
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        try:
            return client.complete(self._port, body, logprobs and self._gives_logprobs, self._key)
        except client.RequestRefused:
            if not logprobs:
                raise
            self._gives_logprobs = False
            return self._complete(body, False)

    def load(self, bodies: list[Body], concurrency: int, logprobs: bool) -> dict[str, Any]:
        """Send the requests, `concurrency` at once, and return the answers and the total time."""
        answers = []
        peak = 0
        started = time.perf_counter()
        with ThreadPoolExecutor(concurrency) as threads:
            try:
                for answer in threads.map(lambda body: self._complete(body, logprobs), bodies):
                    answers.append(answer)
                    self.link.send("update")
            except (client.RequestRefused, ValueError, *_UNREACHABLE) as error:
                threads.shutdown(wait=False, cancel_futures=True)
                time.sleep(0.5)
                self._require_server()
                sys.exit(f"RequestError: request {len(answers) + 1} failed: {error}")
            seconds = time.perf_counter() - started
            peak = supervising.resident_bytes(self._server)
        return {
            "answers": answers,
            "seconds": seconds,
            "peak_bytes": peak,
            "only_chats": self._only_chats,
        }

    def _require_server(self) -> None:
        if (status := self._server.poll()) is not None:
            print("The server has ended.", file=sys.stderr)
            sys.exit(128 - status if status < 0 else status or 1)


def main() -> None:
    service.serve(Driver())
