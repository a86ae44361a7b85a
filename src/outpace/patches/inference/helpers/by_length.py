"""Runs several calls of a model as batches of rows that have about the same length."""

import inspect
from typing import Any

import torch


def run_by_length(model: Any, run: Any, calls: "list[dict[str, Any]]") -> "list[Any]":
    """Return what `run(**call)` returns for each call, computed in batches of like length.

    The rows go back to their calls in order. Outputs at padded positions are zero.
    """
    takes = inspect.signature(type(model).forward).parameters
    config = getattr(model, "config", None)
    has_decoder = getattr(config, "is_encoder_decoder", False)
    is_causal = type(model).__name__.endswith(("CausalLM", "LMHeadModel"))
    on_cpu = next(model.parameters()).device.type == "cpu"
    fewest, most = (256, 1024) if on_cpu else (8192, 32768)  # tokens in a batch

    def split(call: "dict[str, Any]") -> Any:
        """Return the call's rows without padding, and its other arguments, or else None."""
        tensors = {name: value for name, value in call.items() if torch.is_tensor(value)}
        others = {name: value for name, value in call.items() if name not in tensors}
        if "labels" in tensors and not (is_causal and hasattr(model, "loss_function")):
            return None
        tensors.pop("labels", None)
        first = tensors.get("input_ids", next(iter(tensors.values()), None))
        if (
            first is None
            or first.dim() < 2
            or any(t.shape[:1] != first.shape[:1] for t in tensors.values())
        ):
            return None
        if not all(
            isinstance(value, (bool, int, float, str, type(None))) for value in others.values()
        ):
            return None
        if first.is_floating_point() or "attention_mask" not in takes:
            return [
                (0, {n: t[row] for n, t in tensors.items()}) for row in range(len(first))
            ], others
        others.pop("attention_mask", None)
        mask = tensors.setdefault("attention_mask", torch.ones_like(first))
        if (
            mask.shape != first.shape
            or (mask[:, 1:].int() > mask[:, :-1].int()).any()
            or not mask[:, 0].all()
        ):
            return None
        cut = [n for n, t in tensors.items() if t.shape[:2] == first.shape and "decoder" not in n]
        return [
            (length, {n: t[row, :length] if n in cut else t[row] for n, t in tensors.items()})
            for row, length in enumerate((mask != 0).sum(1).tolist())
        ], others

    def combine(function: Any, outputs: "list[Any]", name: str = "") -> Any:
        """Apply `function(name, tensors)` to the tensors at each place in the outputs."""
        first = outputs[0]
        if torch.is_tensor(first):
            return function(name, outputs)
        if isinstance(first, dict):
            return type(first)(**{k: combine(function, [o[k] for o in outputs], k) for k in first})
        if isinstance(first, (list, tuple)):
            parts = [combine(function, list(each), name) for each in zip(*outputs)]
            return type(first)(*parts) if hasattr(first, "_fields") else type(first)(parts)
        return None

    def has_positions(name: str, tensor: Any) -> bool:
        is_a_sequence = tensor.dim() > 2 or name in ("start_logits", "end_logits")
        return is_a_sequence and (not has_decoder or name.startswith("encoder"))

    parts = [split(call) for call in calls]
    alike: dict[str, list[Any]] = {}
    for number, part in enumerate(parts):
        for place, (length, row) in enumerate(part[0] if part else []):
            shapes = [
                (n, t.dtype, () if length and "decoder" not in n else t.shape)
                for n, t in row.items()
            ]
            alike.setdefault(repr((shapes, part[1])), []).append((length, number, place, row))
    done = {}
    for rows in alike.values():
        rows.sort(key=lambda entry: -entry[0])
        while rows:
            width = rows[0][0]
            size = 1
            while size < min(len(rows), most // (width or 64)):
                if size * width >= fewest and rows[size][0] < 0.9 * width:
                    break
                size += 1
            batch, rows = rows[:size], rows[size:]
            join = torch.nn.utils.rnn.pad_sequence if width else lambda each, _: torch.stack(each)
            inputs = {n: join([entry[3][n] for entry in batch], True) for n in batch[0][3]}
            without_cache = {"use_cache": False} if "use_cache" in takes else {}
            output = run(**inputs, **{**parts[batch[0][1]][1], **without_cache})
            for index, (length, number, place, _) in enumerate(batch):
                done[number, place] = (output, index, length, width)

    def gathered(number: int, call: "dict[str, Any]") -> Any:
        found = [done[number, place] for place in range(len(parts[number][0]))]
        tokens = call.get("input_ids", next(filter(torch.is_tensor, call.values())))

        def stacked(name: str, tensors: "list[Any]") -> Any:
            if not (
                found[0][2]
                and has_positions(name, tensors[0])
                and tensors[0].shape[1] == found[0][3]
            ):
                return torch.stack([t[index] for t, (_, index, _, _) in zip(tensors, found)])
            whole = tensors[0].new_zeros(*tokens.shape[:2], *tensors[0].shape[2:])
            for row, tensor, (_, index, length, _) in zip(range(len(whole)), tensors, found):
                whole[row, :length] = tensor[index, :length]
            return whole

        output = combine(stacked, [entry[0] for entry in found])
        if call.get("labels") is None:
            return output
        loss = model.loss_function(output[0], call["labels"], output[0].shape[-1])
        return type(output)(loss=loss, **output) if isinstance(output, dict) else (loss, *output)

    return [gathered(n, call) if parts[n] else run(**call) for n, call in enumerate(calls)]
