"""Starts the server, waits until it answers, and sends it the harness's requests.

This program runs in the trial's sandbox.
"""

import contextlib
import http.client
import itertools
import resource
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

from outpace.probe.programs import service
from outpace.workloads import supervising
from outpace.workloads.serving import client, traffic

Body = dict[str, Any]

_UNREACHABLE = (OSError, http.client.HTTPException)
_WARM_TOKENS = 8
_MOST_FAILURES = 10
_STARTING = (425, 429, 502, 503)
# llama.cpp gives log-probabilities for a request with tools only if it is not streamed.
_WAYS_TO_LOGPROBS = ({"logprobs": True}, {"logprobs": True, "stream": False})


class Driver:
    link: Any
    _only_chats: bool
    _model: str

    def usage(self, flag: str) -> dict[str, Any]:
        """Return what the server prints for `flag`, which asks for its help."""
        server = supervising.start(
            {"port": 0}, [flag], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            return {"text": server.communicate(timeout=120)[0].decode(errors="replace")}
        return {"text": ""}

    def start(self, example: Body, names: list[str], concurrency: int) -> dict[str, Any]:
        """Start the server and warm it up. Return its start-up time, the machine and its model.

        The warm-up has prompts of its own, so that no prefix cache holds the user's.
        """
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._key = (
            sys.argv[sys.argv.index("--api-key") + 1] if "--api-key" in sys.argv[:-1] else None
        )
        self._named = example.get("model")
        self._ways = {has_tools: list(_WAYS_TO_LOGPROBS) for has_tools in (False, True)}
        """For requests with and without tools, the ways that the server has not refused."""
        machine = supervising.machine()
        started = time.perf_counter()
        self._server = supervising.start({"port": self._port})
        _allow_connections()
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
        return {"seconds": seconds, "machine": machine, "model": self._described()}

    def _described(self) -> dict[str, Any]:
        """Return the fields of a `Load` that the server's list of models gives."""
        with contextlib.suppress(ValueError, LookupError, TypeError, *_UNREACHABLE):
            listed = client.get(self._port, "/v1/models", self._key)["data"]
            entry = next((entry for entry in listed if entry["id"] == self._model), listed[0])
            meta = entry.get("meta") or {}
            weights = meta.get("n_params")
            return {
                "context_tokens": meta.get("n_ctx") or entry.get("max_model_len"),
                "weight_bits": round(8 * meta["size"] / weights, 2) if weights else None,
            }
        return {}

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
            listed = [
                entry["id"] for entry in client.get(self._port, "/v1/models", self._key)["data"]
            ]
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

    def _complete(self, body: Body, logprobs: bool, started: float | None = None) -> dict[str, Any]:
        body = {"model": self._model, **body}
        if self._only_chats and "prompt" in body:
            body["messages"] = [{"role": "user", "content": body.pop("prompt")}]
        has_tools = bool(body.get("tools"))
        for way in self._ways[has_tools] if logprobs else []:
            try:
                return client.complete(self._port, body, self._key, started=started, **way)
            except client.RequestRefused:
                self._ways[has_tools] = [other for other in self._ways[has_tools] if other != way]
        return client.complete(self._port, body, self._key, started=started)

    def load(
        self,
        bodies: list[Body],
        concurrency: int,
        logprobs: bool,
        offsets: list[float] | None = None,
        allowances: Sequence[tuple[str, float, int]] = (),
    ) -> dict[str, Any]:
        """Send the requests as `traffic.send` does, and return the answers and the total time."""
        started = time.perf_counter()
        try:
            answers = traffic.send(
                lambda index, due: self._complete(bodies[index], logprobs, due),
                len(bodies),
                concurrency,
                offsets,
                [traffic.Allowance(*fields) for fields in allowances],
                lambda: self.link.send("update"),
            )
        except traffic.RequestFailed as error:
            time.sleep(0.5)
            self._require_server()
            sys.exit(f"RequestError: request {error.index + 1} failed: {error}")
        return {
            "answers": list(answers.items()),
            "seconds": time.perf_counter() - started,
            "peak_bytes": supervising.resident_bytes(self._server),
            "only_chats": self._only_chats,
        }

    def _require_server(self) -> None:
        if (status := self._server.poll()) is not None:
            print("The server has ended.", file=sys.stderr)
            sys.exit(128 - status if status < 0 else status or 1)


def _allow_connections() -> None:
    """Raise this process's limit on open files, since every waiting request holds one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * traffic.MOST_AT_ONCE), hard))


def main() -> None:
    service.serve(Driver())
