"""Scores answers with the model as a trainer would: one forward pass over prompt and answer."""

from __future__ import annotations

import json
import sys
from typing import Any

import torch

from . import service

_FLOAT32_UP_TO = 2e9


class Scorer:
    def __init__(self, name: str) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self._tokenizer: Any = AutoTokenizer.from_pretrained(name, local_files_only=True)
        model: Any = AutoModelForCausalLM.from_pretrained(name, local_files_only=True)
        model = model.float() if model.num_parameters() < _FLOAT32_UP_TO else model
        self._model = model.to("cuda" if torch.cuda.is_available() else "cpu").eval()
        ends = self._model.generation_config.eos_token_id
        self._ends = [*(ends if isinstance(ends, list) else [ends]), self._tokenizer.eos_token_id]

    def score(
        self, body: dict[str, Any], text: str, parts: list[dict[str, str]] | None, finish: str
    ) -> dict[str, Any]:
        """Return the log-probability of each token of the reply, and of an end token after it.

        `best` holds the log-probability of the most likely token at each of those positions. The
        result is empty if the chat template cannot write the reply's `parts`.
        """
        if "messages" in body:
            prompt = _rendered(self._tokenizer, body)
            start = self._tokenizer(prompt, add_special_tokens=False)["input_ids"]
        else:
            start = self._tokenizer(body["prompt"])["input_ids"]
        if parts:
            ends = [self._tokenizer.decode([token]) for token in self._ends if token is not None]
            written = as_written(self._tokenizer, body, parts, finish, ends)
            if written is None:
                return {}
            text = written
        tokens = self._tokenizer(text, add_special_tokens=False)["input_ids"]
        with torch.no_grad():
            ids = torch.tensor([start + tokens], device=self._model.device)
            logits = self._model(ids).logits[0, len(start) - 1 :]
        logprobs = logits.float().log_softmax(-1)
        chosen = [float(logprobs[index, token]) for index, token in enumerate(tokens)]
        end = max(float(logprobs[-1, token]) for token in self._ends if token is not None)
        return {
            "tokens": tokens,
            "logprobs": [*chosen, end],
            "best": logprobs.max(-1).values.tolist(),
        }


def _rendered(tokenizer: Any, body: dict[str, Any], *replies: dict[str, Any]) -> str:
    """Return the request's chat as the model reads it, ready for a reply unless one is given."""
    return str(
        tokenizer.apply_chat_template(
            [*body["messages"], *replies],
            tools=body.get("tools"),
            add_generation_prompt=not replies,
            tokenize=False,
            **body.get("chat_template_kwargs") or {},
        )
    )


def as_written(
    tokenizer: Any, body: dict[str, Any], parts: list[dict[str, str]], finish: str, ends: list[str]
) -> str | None:
    """Return what the model wrote for a reply with reasoning or tool calls, tags included.

    The chat template supplies the tags. Return None if it leaves a part out.
    """
    from jinja2 import TemplateError

    if "messages" not in body:
        return None
    prompt = _rendered(tokenizer, body)
    try:
        whole = _rendered(tokenizer, body, _message(parts))
    except (TemplateError, TypeError):
        return None
    written = whole[len(prompt) :]
    for end in ends:
        written = written.partition(end)[0]
    texts = [part["text"].strip() for part in parts if part["kind"] != "arguments"]
    if not whole.startswith(prompt) or not all(text in written for text in texts):
        return None
    if finish != "length":
        return written
    # The template closes tags that the model never reached.
    before, last, _ = written.rpartition(parts[-1]["text"].strip())
    return before + last if last else None


def _message(parts: list[dict[str, str]]) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": ""}
    function: dict[str, Any] = {}
    for part in parts:
        text = part["text"].strip()
        if part["kind"] == "reasoning":  # templates differ on the name
            message |= dict.fromkeys(("reasoning_content", "reasoning", "thinking"), text)
        elif part["kind"] == "content":
            message["content"] = text
        elif part["kind"] == "tool":
            function = {"name": text, "arguments": {}}
            message.setdefault("tool_calls", []).append({"type": "function", "function": function})
        else:
            try:
                function["arguments"] = json.loads(text)
            except ValueError:
                function["arguments"] = text
    return message


if __name__ == "__main__":
    service.serve(Scorer(sys.argv[1]))
