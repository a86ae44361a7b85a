"""Runs several greedy calls of `generate` as batches."""

from typing import Any

import torch


def generate_together(model: Any, run: Any, calls: "list[dict[str, Any]]") -> "list[Any]":
    """Return what `run(**call)` returns for each call, with single prompts generated in batches."""
    has_decoder = model.config.is_encoder_decoder
    size = 16 if model.device.type == "cpu" else 64

    def option(call: "dict[str, Any]", name: str) -> Any:
        return call.get(name, getattr(model.generation_config, name, None))

    alike: dict[str, list[Any]] = {}
    for number, call in enumerate(calls):
        others = dict(call)
        prompt = others.pop("input_ids", others.pop("inputs", None))
        mask = others.pop("attention_mask", None)
        is_plain = all(isinstance(v, (bool, int, float, type(None))) for v in others.values())
        refused = ("do_sample", "return_dict_in_generate", "min_length", "no_repeat_ngram_size")
        if (
            is_plain
            and prompt is not None
            and prompt.dim() == 2
            and len(prompt) == 1
            and (mask is None or mask.all())
            and (option(call, "num_return_sequences") or 1) == 1
            and (option(call, "repetition_penalty") or 1) == 1
            and not any(option(call, name) for name in refused[: 2 if has_decoder else 4])
            and (has_decoder or option(call, "max_new_tokens"))
        ):
            alike.setdefault(repr(others), []).append((prompt[0], number, others))
    results = {}
    for entries in alike.values():
        entries.sort(key=lambda entry: -len(entry[0]))
        others = entries[0][2]
        end = option(others, "eos_token_id")
        ends = [] if end is None else torch.as_tensor(end).flatten().tolist()
        pad = option(others, "pad_token_id")
        pad = [*ends, 0][0] if pad is None else pad
        for start in range(0, len(entries), size):
            batch = entries[start : start + size]
            width = len(batch[0][0])
            tokens = batch[0][0].new_full((len(batch), width), pad)
            mask = torch.zeros_like(tokens)
            for row, (prompt, _, _) in enumerate(batch):
                real = slice(0, len(prompt)) if has_decoder else slice(width - len(prompt), width)
                tokens[row, real] = prompt
                mask[row, real] = 1
            texts = run(input_ids=tokens, attention_mask=mask, **{**others, "pad_token_id": pad})
            for text, (prompt, number, _) in zip(texts, batch):
                first, new = (0, 1) if has_decoder else (width - len(prompt), width)
                stops = [
                    new + i + 1 for i, token in enumerate(text[new:].tolist()) if token in ends
                ]
                results[number] = text[None, first : min(stops, default=len(text))]
    return [results[n] if n in results else run(**call) for n, call in enumerate(calls)]
