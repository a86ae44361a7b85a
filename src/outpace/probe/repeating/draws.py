"""Replaces a model's own random draws with a fixed pattern along the last dimension.

The pattern depends neither on the order of the draws nor on the batch. So hand-written dropout and
noise can be compared with each other, and with torch's dropout. A changed rate or scale still
changes the result.
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from typing import Any

import torch

from .. import patching
from .streams import Streams

_GOLDEN = (math.sqrt(5) - 1) / 2
_SHORTEST_ROW = 8
_BELOW = ("lt", "le", "less", "__lt__", "__le__")
_ABOVE = ("gt", "ge", "greater", "__gt__", "__ge__")


class Counts:
    """What the forward passes of training would have drawn: see `verify.evidence.Rank`."""

    def __init__(self) -> None:
        self.phase: Callable[[], str] = str
        self.drawn = 0
        self.rare = 0.0
        self.short = 0

    def is_on(self) -> bool:
        return self.phase() == "forward"

    def add(self, values: int) -> None:
        self.drawn += values if self.is_on() else 0

    def add_rate(self, values: int, chance: Any) -> None:
        if self.is_on():
            chance = torch.as_tensor(chance).detach().float()
            self.rare += values * float(torch.minimum(chance, 1 - chance).mean())

    def summary(self) -> dict[str, Any]:
        return {"fixed_draws": self.drawn, "rare_outcomes": self.rare, "short_draws": self.short}


counts = Counts()


def _is_short(drawn: Any) -> bool:
    return bool((drawn.shape or [1])[-1] < _SHORTEST_ROW)


class _Uniform(torch.Tensor):  # type: ignore[misc]
    """Uniform values, whose comparison with a rate gives one mask whichever way it is written."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            name = getattr(function, "__name__", "")
            if name in _BELOW + _ABOVE and len(args) == 2 and isinstance(args[1], float):
                counts.add_rate(args[0].numel(), args[1])
                counts.short -= args[0].numel() if _is_short(args[0]) and counts.is_on() else 0
                return _event(args[0], args[1] if name in _BELOW else 1 - args[1])
            return function(*args, **(kwargs or {}))


def _uniform(like: Any) -> Any:
    places = torch.arange(1, (like.shape or [1])[-1] + 1, dtype=torch.float64, device="cpu")
    values = (places * _GOLDEN % 1).float().to(like.device)
    return values.expand(like.shape) if like.dim() else values[0]


def _normal(like: Any) -> Any:
    return math.sqrt(2) * torch.erfinv(2 * _uniform(like) - 1)


def _event(like: Any, chance: Any) -> Any:
    """Return a mask that holds with this chance. The rarer outcome always has the same places."""
    values = _uniform(like)
    chance = torch.as_tensor(chance, device=like.device).float()
    return torch.where(chance >= 0.5, values >= 1 - chance, values < chance)


def _argument(args: Any, kwargs: Any, place: int, name: str, default: Any) -> Any:
    return args[place] if len(args) > place else kwargs.get(name, default)


def _within_bounds(drawn: Any, args: Any, kwargs: Any) -> Any:
    low = _argument(args, kwargs, 1, "from", 0.0)
    return low + (_argument(args, kwargs, 2, "to", 1.0) - low) * _uniform(drawn)


def _shifted_normal(first: int) -> Callable[..., Any]:
    def values(drawn: Any, args: Any, kwargs: Any) -> Any:
        mean = _argument(args, kwargs, first, "mean", 0.0)
        return mean + _argument(args, kwargs, first + 1, "std", 1.0) * _normal(drawn)

    return values


def _bernoulli(drawn: Any, args: Any, kwargs: Any) -> Any:
    chance = _argument(args, kwargs, 1, "p", 0.5 if drawn is args[0] else args[0])
    counts.add_rate(drawn.numel(), chance)
    return _event(drawn, chance)


_VALUES: dict[str, Callable[..., Any]] = {
    "rand": lambda drawn, args, kw: _uniform(drawn),
    "rand_like": lambda drawn, args, kw: _uniform(drawn),
    "randn": lambda drawn, args, kw: _normal(drawn),
    "randn_like": lambda drawn, args, kw: _normal(drawn),
    "normal": _shifted_normal(0),
    "bernoulli": _bernoulli,
    "Tensor.bernoulli": _bernoulli,
    "Tensor.bernoulli_": _bernoulli,
    "Tensor.uniform_": _within_bounds,
    "Tensor.normal_": _shifted_normal(1),
}


def install(phase: Callable[[], str]) -> None:
    """Replace the draws. Call it after `randomness.fix`, whose plain dropout it replaces."""
    counts.phase = phase
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # a compiled graph would not be counted
    Streams(phase).install()
    for path, values in _VALUES.items():
        owner, _, name = path.rpartition(".")
        patching.wrap(torch.Tensor if owner else torch, name)(_replacing(name, values))
    functional = torch.nn.functional
    functional.dropout = _dropout
    patching.wrap(functional, "scaled_dot_product_attention")(_attention)


def _replacing(name: str, values: Callable[..., Any]) -> Callable[..., Any]:
    def replaced(draw: patching.Original, /, *args: Any, **kwargs: Any) -> Any:
        if counts.phase() not in ("forward", "backward"):
            return draw(*args, **kwargs)
        # The real function gives the shape and the format, and leaves the job's stream alone.
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(gpus):
            drawn = draw(*args, **kwargs)
        with torch.no_grad():
            drawn.copy_(values(drawn, args, kwargs))
        counts.add(drawn.numel())
        if name in ("rand", "rand_like", "uniform_") and _is_short(drawn) and counts.is_on():
            counts.short += drawn.numel()
        return drawn.as_subclass(_Uniform) if name in ("rand", "rand_like") else drawn

    return replaced


def _dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not (training and p):
        return input
    counts.add(input.numel())
    counts.add_rate(input.numel(), p)
    return input * _event(input, 1 - p) / (1 - p) if p < 1 else input * 0


def _attention(
    attend: patching.Original,
    /,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if dropout_p:  # dropping the same keys for every query is dropping their values
        weights = query[..., 0].numel() * key.shape[-2]
        counts.add(weights)
        counts.add_rate(weights, dropout_p)
        value = value * _event(value.mT, 1 - dropout_p).mT / (1 - dropout_p)
    return attend(query, key, value, attn_mask, 0.0, *args, **kwargs)
