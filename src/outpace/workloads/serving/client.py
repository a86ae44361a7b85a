"""Sends one request to an OpenAI-compatible server on this machine, and times its stream."""

import http.client
import json
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from sseclient import SSEClient

_RIVALS = 5


class RequestRefused(Exception):
    def __init__(self, status: int, said: str) -> None:
        super().__init__(f"HTTP {status}: {' '.join(said.split())[:200]}")
        self.status = status


def get(port: int, path: str) -> Any:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request("GET", path)
        return json.loads(connection.getresponse().read())
    finally:
        connection.close()


def complete(port: int, body: dict[str, Any], logprobs: bool, key: str | None) -> dict[str, Any]:
    """Send one request, and return the fields of its `Answer`."""
    chat = "messages" in body
    wanted = {"logprobs": True, "top_logprobs": _RIVALS} if chat else {"logprobs": _RIVALS}
    sent = {
        **body,
        "stream": True,
        "stream_options": {"include_usage": True},
        **(wanted if logprobs else {}),
    }
    headers = {
        "Content-Type": "application/json",
        **({"Authorization": f"Bearer {key}"} if key else {}),
    }
    answer: dict[str, Any] = {"text": "", "finish": "", "tokens": [], "token_count": 0}
    connection = http.client.HTTPConnection("127.0.0.1", port)
    started = perf_counter()
    pieces = 0
    try:
        connection.request(
            "POST", "/v1/chat/completions" if chat else "/v1/completions", json.dumps(sent), headers
        )
        for chunk in _chunks(connection.getresponse()):
            if text := _add(answer, chunk):
                pieces += 1
                answer["text"] += text
                answer.setdefault("first_seconds", perf_counter() - started)
    finally:
        connection.close()
    seconds = perf_counter() - started
    return {
        "first_seconds": seconds,
        **answer,
        "seconds": seconds,
        "token_count": answer["token_count"] or pieces,
    }


def _chunks(response: http.client.HTTPResponse) -> Iterator[Any]:
    if response.status != 200:
        raise RequestRefused(response.status, response.read(2000).decode(errors="replace"))
    if "event-stream" not in response.getheader("Content-Type", ""):
        yield json.loads(response.read())
        return
    for event in SSEClient(response).events():
        if event.data.strip() == "[DONE]":
            return
        yield json.loads(event.data)


def _add(answer: dict[str, Any], chunk: dict[str, Any]) -> str:
    """Add the chunk's usage, finish reason and tokens to `answer`, and return the chunk's text."""
    if chunk.get("error"):
        raise RequestRefused(200, str(chunk["error"]))
    usage = chunk.get("usage") or {}
    answer["token_count"] = usage.get("completion_tokens") or answer["token_count"]
    choice = (chunk.get("choices") or [{}])[0]
    answer["finish"] = choice.get("finish_reason") or answer["finish"]
    given = choice.get("logprobs") or {}
    for token in given.get("content") or []:
        rivals = {rival["token"]: rival["logprob"] for rival in token.get("top_logprobs") or []}
        answer["tokens"].append(
            {"text": token["token"], "logprob": token["logprob"], "rivals": rivals}
        )
    for index, text in enumerate(given.get("tokens") or []):
        rivals = (given.get("top_logprobs") or [None] * (index + 1))[index] or {}
        answer["tokens"].append(
            {"text": text, "logprob": given["token_logprobs"][index] or 0.0, "rivals": rivals}
        )
    part = choice.get("delta") or choice.get("message") or {}
    calls = [call.get("function") or {} for call in part.get("tool_calls") or []]
    texts = [
        choice.get("text"),
        part.get("reasoning_content") or part.get("reasoning"),
        part.get("content"),
    ]
    return "".join(
        filter(None, [*texts, *(call.get(key) for call in calls for key in ("name", "arguments"))])
    )
