"""Splits a model call into samples: a key for each row's input, and fingerprints of its output."""

from __future__ import annotations

import functools
import hashlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import channel, device
from ..auditing.sketch import exact_type

_PROJECTIONS = 8
_WIDTH = 1021
_PERIOD = 4093
_MOST_VALUES = 1 << 22
_NOT_TOKENS = ("mask", "position", "label", "type", "length", "decoder", "target")
_NOT_OUTPUTS = ("past", "cache", "attentions", "mask", "input_ids", "token_type_ids")


@functools.cache
def _patterns(where: Any) -> tuple[Any, Any]:
    generator = torch.Generator().manual_seed(0)
    signs = torch.randint(2, (_PERIOD,), generator=generator, device="cpu") * 2 - 1
    mixing = torch.randn(
        _WIDTH, _PROJECTIONS, generator=generator, device="cpu", dtype=torch.float32
    )
    dtype = exact_type(where)
    return signs.to(where, dtype), mixing.to(where, dtype) / _PROJECTIONS**0.5


def fingerprints(tensor: Any) -> list[list[float]]:
    """Return the norm and seeded projections of each row. Zeros at a row's end change nothing.

    Infinities count as zero, since masks make them, and NaN counts as a large number.
    """
    rows = device.local(tensor).reshape(len(tensor), -1)
    signs, mixing = _patterns(rows.device)
    found = []
    for some in rows.split(max(1, _MOST_VALUES // max(1, rows.shape[1]))):
        folded = signs.new_zeros(len(some), min(_WIDTH, rows.shape[1]))
        squares = signs.new_zeros(len(some))
        for part in some.split(_PERIOD * _WIDTH, dim=1):
            part = part.to(signs.dtype).nan_to_num(1e9, 0.0, 0.0)
            part.masked_fill_(part.abs() > 1e30, 0.0)
            squares += part.square().sum(1)
            part = torch.nn.functional.pad(part, (0, -part.shape[1] % folded.shape[1]))
            part = part.view(len(some), -1, folded.shape[1])
            folded += signs[: part.shape[1]] @ part
        projections = folded @ mixing[: folded.shape[1]]
        found += torch.cat([squares.sqrt()[:, None], projections], 1).tolist()
    return found


def tensors_in(thing: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each tensor inside mappings and sequences, with the keys that lead to it."""
    if torch.is_tensor(thing):
        if thing.numel() and not thing.is_nested and not thing.is_quantized:
            yield name, thing
    elif isinstance(thing, Mapping):
        for key, part in thing.items():
            yield from tensors_in(part, f"{name}.{key}".lstrip("."))
    elif isinstance(thing, (list, tuple)):
        for part in thing:
            yield from tensors_in(part, name)


def parameter_names(model: Any) -> list[str]:
    """Return the names that the model's `forward` takes."""
    if isinstance(model, torch.jit.ScriptModule):
        return []
    parameters = inspect.signature(type(model).forward).parameters.values()
    return [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD][1:]


def named_arguments(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = parameter_names(model)
    names += [f"argument_{number}" for number in range(len(names), len(args))]
    return {**dict(zip(names, args)), **kwargs}


def token_ids(model: Any, *names: str) -> set[int]:
    """Return the special tokens of these names that the model's configs give."""
    owners = [getattr(model, owner, None) for owner in ("config", "generation_config")]
    values = [getattr(owner, name, None) for owner in owners for name in names]
    listed = [value if isinstance(value, (list, tuple)) else [value] for value in values]
    return {token for tokens in listed for token in tokens if isinstance(token, int)}


def _is_an_output(name: str) -> bool:
    return not any(word in name for word in _NOT_OUTPUTS)


class Inputs:
    """The rows of one call.

    A row's key is a digest of its tokens without padding. A row without tokens has an empty key.
    """

    def __init__(self, model: Any, arguments: dict[str, Any]) -> None:
        given = [(name.rpartition(".")[2], tensor) for name, tensor in tensors_in(arguments)]
        named = dict(reversed(given))
        is_tokens = {
            name: tensor.dtype in (torch.int32, torch.int64) and tensor.dim() in (1, 2)
            for name, tensor in named.items()
        }
        sources = [
            named[name]
            for name in ("input_ids", *(name for name, _ in given))
            if is_tokens.get(name) and not any(word in name for word in _NOT_TOKENS)
        ]
        self.floats = next(
            (t for name, t in given if t.is_floating_point() and t.dim() and "mask" not in name),
            None,
        )
        # Beside floats, a vector of integers is more likely lengths or classes than one text.
        if self.floats is not None:
            sources = [tensor for tensor in sources if tensor.dim() == 2]
        self.source = torch.atleast_2d(sources[0]) if sources else None
        decodes = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        self.target = named.get("decoder_input_ids", named.get("labels") if decodes else None)
        first = next(
            (t for t in (self.source, self.target, self.floats) if t is not None),
            given[0][1] if given else None,
        )
        self.is_batched = first is not None and (sources[0] if sources else first).dim() > 1
        self.count = len(first) if first is not None and self.is_batched else 1
        # A detector takes a list of images, and its outputs have a row for each object.
        lists = [value for value in arguments.values() if isinstance(value, (list, tuple))]
        images = [each for each in lists if each and each[0] is first and first is self.floats]
        self._is_a_list = bool(images)
        self.count = len(images[0]) if images else self.count
        self._pads = {0, -100} | token_ids(model, "pad_token_id", "eos_token_id")
        self._source_mask = named.get("attention_mask")
        self._target_mask = named.get("decoder_attention_mask")

    @property
    def fed_back(self) -> Any:
        """The tokens that a loop of generation extends, or None."""
        return self.source if self.target is None else self.target

    @functools.cached_property
    def positions(self) -> list[list[int]]:
        return self._real(self.source, self._source_mask)

    @functools.cached_property
    def keys(self) -> list[str]:
        if self.source is None:
            return [""] * self.count
        texts = (
            repr([row[index] for index in real])
            for row, real in zip(self.source.tolist(), self.positions)
        )
        return [hashlib.blake2b(text.encode(), digest_size=8).hexdigest() for text in texts]

    @functools.cached_property
    def float_fingerprints(self) -> list[list[float]]:
        """Tells apart the rows that have the same key, such as images under one prompt."""
        if self.floats is None or len(self.floats) != self.count:
            return [[]] * self.count
        return fingerprints(self.floats)

    @property
    def padding(self) -> tuple[int, int]:
        """The number of positions that the mask hides, and of all positions."""
        mask: Any = self._source_mask
        if self.source is None:
            return 0, 0
        has_mask = mask is not None and mask.shape == self.source.shape
        return int((mask == 0).sum()) if has_mask else 0, self.source.numel()

    def _real(self, tokens: Any, mask: Any) -> list[list[int]]:
        """Return each row's positions without padding.

        Trailing pad tokens are left out even where a mask shows them, so that a row has the same
        key with a mask and without one.
        """
        if tokens is None or tokens.dim() != 2:
            return []
        fits = mask is not None and mask.shape == tokens.shape
        shown = (mask if fits else torch.ones_like(tokens)).tolist()
        found = []
        for row, flags in zip(tokens.tolist(), shown):
            real = [index for index, flag in enumerate(flags) if flag] or [0]
            end = len(real)
            while end > 1 and row[real[end - 1]] in self._pads:
                end -= 1
            found.append(real[:end])
        return found

    @staticmethod
    def _last_positions(tokens: Any, mask: Any) -> list[int]:
        """Return each row's last position that the mask shows."""
        width = tokens.shape[1]
        if mask is None or mask.shape != tokens.shape:
            return [width - 1] * len(tokens)
        places = torch.arange(width, device=mask.device)
        found: list[int] = (places * (mask != 0)).amax(1).tolist()
        return found

    def samples(self, returned: Any) -> list[dict[str, Any]]:
        """Return the fields of a `Sample` for each row.

        Where the outputs do not have the inputs' rows, as with a graph or with vectors of ids, each
        row of an output is a sample without a key.
        """
        outputs = [{}] if self._is_a_list else self._outputs(returned)
        found = [(name, t) for name, t in tensors_in(returned) if t.dim() and _is_an_output(name)]
        ids = self.source.shape[1] if self.source is not None and not self.is_batched else None
        if outputs[0] and not any(len(t) == ids or (ids and t.dim() > 1) for _, t in found):
            return [{"key": key, "outputs": own} for key, own in zip(self.keys, outputs)]
        return [
            {"key": "", "outputs": {name or "output": [(tensor[0].numel(), channel.pack(values))]}}
            for name, tensor in found
            for values in fingerprints(tensor)
        ]

    def _outputs(self, returned: Any) -> list[dict[str, list[tuple[int, str]]]]:
        """Return each row's outputs by name. Each is given in several forms, the fullest first.

        A form is its number of values and its fingerprint. An output for each position is given at
        all real positions, and at the last one.
        """
        rows: list[dict[str, list[tuple[int, str]]]] = [{} for _ in range(self.count)]
        for name, tensor in tensors_in(returned):
            if not (_is_an_output(name) and (tensor.dim() or name)):
                continue
            if self.count == 1 and tensor.shape[:1] != (1,):
                tensor = tensor[None]
            if tensor.shape[:1] != (self.count,):
                continue
            name = name or "output"
            number = sum(known.partition("#")[0] == name for known in rows[0])
            for row, forms in zip(rows, self._forms(name, tensor)):
                row[f"{name}#{number + 1}" if number else name] = forms
        return rows

    def _forms(self, name: str, tensor: Any) -> list[list[tuple[int, str]]]:
        sides = [(self.source, self._source_mask)]
        if not name.startswith("encoder"):
            sides.insert(0, (self.target, self._target_mask))
        fitting = [
            (tokens, mask)
            for tokens, mask in sides
            if tokens is not None and tokens.dim() == 2 and tensor.shape[:2] == tokens.shape
        ]
        forms: list[list[tuple[int, str]]] = [[] for _ in range(self.count)]
        # The width of a matrix may equal the number of positions by chance.
        if not fitting or tensor.dim() == 2:
            for row, values in zip(forms, fingerprints(tensor)):
                row.append((tensor[0].numel(), channel.pack(values)))
        for tokens, mask in fitting[:1]:
            ends = self._last_positions(tokens, mask)
            for row, values, real, end in zip(forms, tensor, self._real(tokens, mask), ends):
                for part in (values[real], values[end]):
                    row.append((part.numel(), channel.pack(fingerprints(part[None])[0])))
        return forms
