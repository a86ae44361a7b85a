"""Sends one request to an OpenAI-compatible server on this machine, and times its stream."""

import http.client
import json
from collections import defaultdict
from collections.abc import Iterator
from time import perf_counter
from typing import Any

from sseclient import SSEClient

_RIVALS = 5
_KINDS = ("reasoning", "content", "tool", "arguments")


class RequestRefused(Exception):
    def __init__(self, status: int, said: str) -> None:
        super().__init__(f"HTTP {status}: {' '.join(said.split())[:200]}")
        self.status = status


def _headers(key: str | None) -> dict[str, str]:
    return {
        "Content-Type": "application/json",
        **({"Authorization": f"Bearer {key}"} if key else {}),
    }


def get(port: int, path: str, key: str | None = None) -> Any:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request("GET", path, headers=_headers(key))
        return json.loads(connection.getresponse().read())
    finally:
        connection.close()


def complete(
    port: int,
    body: dict[str, Any],
    key: str | None = None,
    logprobs: bool = False,
    stream: bool = True,
    started: float | None = None,
) -> dict[str, Any]:
    """Send one request, and return the fields of its `Answer`.

    Its times count from `started`, a reading of `perf_counter`, and by default from now.
    """
    chat = "messages" in body
    wanted = {"logprobs": True, "top_logprobs": _RIVALS} if chat else {"logprobs": _RIVALS}
    sent = {
        **{name: value for name, value in body.items() if name != "stream_options"},
        "stream": stream,
        **({"stream_options": {"include_usage": True}} if stream else {}),
        **(wanted if logprobs else {}),
    }
    reply = Reply()
    connection = http.client.HTTPConnection("127.0.0.1", port)
    started = started or perf_counter()
    first_seconds = None
    try:
        connection.request(
            "POST",
            "/v1/chat/completions" if chat else "/v1/completions",
            json.dumps(sent),
            _headers(key),
        )
        for chunk in _chunks(connection.getresponse()):
            if reply.add(chunk) and first_seconds is None:
                first_seconds = perf_counter() - started
    finally:
        connection.close()
    seconds = perf_counter() - started
    return {**reply.fields(), "first_seconds": first_seconds or seconds, "seconds": seconds}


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


class Reply:
    """Puts a reply together from the chunks of its stream, or from one whole message."""

    def __init__(self) -> None:
        self._texts: dict[tuple[int, int], str] = defaultdict(str)
        """By the number of the tool call (-1 for none), and the index in `_KINDS`."""
        self._tokens: list[dict[str, Any]] = []
        self._finish = ""
        self._token_count = 0
        self._pieces = 0

    def add(self, chunk: dict[str, Any]) -> bool:
        """Take in a chunk, and return whether it has any text."""
        if chunk.get("error"):
            raise RequestRefused(200, str(chunk["error"]))
        usage = chunk.get("usage") or {}
        self._token_count = usage.get("completion_tokens") or self._token_count
        choice = (chunk.get("choices") or [{}])[0]
        self._finish = choice.get("finish_reason") or self._finish
        text = ""
        for call, kind, piece in _pieces(choice):
            if piece:
                self._texts[call, _KINDS.index(kind)] += piece
                text += piece
        tokens = list(_tokens(choice.get("logprobs") or {}))
        if text and not tokens:
            tokens = [{"text": text, "logprob": 0.0, "is_scored": False}]
        self._tokens += tokens
        self._pieces += bool(text)
        return bool(text)

    def fields(self) -> dict[str, Any]:
        """Return the fields of its `Answer`, other than the times."""
        parts = [
            {"kind": _KINDS[kind], "text": text} for (_, kind), text in sorted(self._texts.items())
        ]
        is_plain = all(part["kind"] == "content" for part in parts)
        has_scores = any(token.get("is_scored", True) for token in self._tokens)
        return {
            "text": "".join(part["text"] for part in parts),
            "parts": [] if is_plain else [part for part in parts if part["text"].strip()],
            "finish": self._finish,
            "tokens": self._tokens if has_scores else [],
            "token_count": self._token_count or self._pieces,
        }


def _pieces(choice: dict[str, Any]) -> Iterator[tuple[int, str, str | None]]:
    """Yield each text of a chunk, with the number of its tool call and its kind."""
    message = choice.get("delta") or choice.get("message") or {}
    yield -1, "reasoning", message.get("reasoning_content") or message.get("reasoning")
    yield -1, "content", choice.get("text") or message.get("content")
    for position, call in enumerate(message.get("tool_calls") or []):
        function = call.get("function") or {}
        number = position if call.get("index") is None else call["index"]
        arguments = function.get("arguments")
        yield number, "tool", function.get("name")
        yield (
            number,
            "arguments",
            json.dumps(arguments) if isinstance(arguments, dict) else arguments,
        )


def _tokens(logprobs: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the tokens of a chunk, which come in the format of chats or that of completions."""
    for token in logprobs.get("content") or []:
        rivals = {rival["token"]: rival["logprob"] for rival in token.get("top_logprobs") or []}
        # In a whole message, llama.cpp gives a drafted token a probability of 1 and no rivals.
        is_scored = bool(rivals or token["logprob"])
        yield {
            "text": token["token"],
            "logprob": token["logprob"],
            "rivals": rivals,
            "is_scored": is_scored,
        }
    for index, text in enumerate(logprobs.get("tokens") or []):
        rivals = (logprobs.get("top_logprobs") or [None] * (index + 1))[index] or {}
        yield {"text": text, "logprob": logprobs["token_logprobs"][index] or 0.0, "rivals": rivals}
