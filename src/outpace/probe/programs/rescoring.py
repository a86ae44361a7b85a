"""Scores answers with the model as a trainer would: one forward pass over prompt and answer."""

from __future__ import annotations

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

    def score(self, body: dict[str, Any], text: str) -> dict[str, Any]:
        """Return the log-probability of each token of `text`, and of an end token after it.

        `best` holds the log-probability of the most likely token at each of those positions.
        """
        if "messages" in body:
            prompt = self._tokenizer.apply_chat_template(
                body["messages"], add_generation_prompt=True, tokenize=False
            )
            start = self._tokenizer(prompt, add_special_tokens=False)["input_ids"]
        else:
            start = self._tokenizer(body["prompt"])["input_ids"]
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


if __name__ == "__main__":
    service.serve(Scorer(sys.argv[1]))
