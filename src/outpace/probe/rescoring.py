"""Reads answers with the model itself, as a trainer would: in one forward pass over prompt and answer."""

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
        """For each token of `text`, and for an end after it: its log-probability, and the best token's."""
        if "messages" in body:
            prompt = self._tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, tokenize=False)
            start = self._tokenizer(prompt, add_special_tokens=False)["input_ids"]
        else:
            start = self._tokenizer(body["prompt"])["input_ids"]
        tokens = self._tokenizer(text, add_special_tokens=False)["input_ids"]
        with torch.no_grad():
            logits = self._model(torch.tensor([start + tokens], device=self._model.device)).logits[0, len(start) - 1 :]
        chances = logits.float().log_softmax(-1)
        chosen = [float(chances[index, token]) for index, token in enumerate(tokens)]
        end = max(float(chances[-1, token]) for token in self._ends if token is not None)
        return {"tokens": tokens, "logprobs": [*chosen, end], "best": chances.max(-1).values.tolist()}


if __name__ == "__main__":
    service.serve(Scorer(sys.argv[1]))
