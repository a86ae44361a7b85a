"""Records where the job calls its models and how, for the rewrites."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch

from .. import locations
from .rows import Inputs, parameter_names

_DEEPEST_NAME = 3
_MOST_ITEMS = 100
_FEWEST_LENGTHS = 8
_MOST_LENGTHS = 100_000
_SORTED_CORRELATION = 0.75


def _seen(frame: FrameType, event: str, argument: Any) -> None:
    """Marks a frame as counted. Python calls a frame's `f_trace` only under a trace function."""


class Sites:
    def __init__(self, config: dict[str, Any]) -> None:
        self._locations = locations.Locations(config)
        self._sites: dict[tuple[Any, ...], dict[str, Any]] = {}

    def see(self, model: Any, method: str, arguments: dict[str, Any]) -> dict[str, Any]:
        """Count a call, and return its site: the fields of `verify.inference.evidence.Site`."""
        stack = [
            (frame, location)
            for frame in locations.frames(sys._getframe())
            if not locations.in_a_library(frame.f_code.co_filename)
            and (location := self._locations.at(frame))
        ]
        key = (id(model), method, *(location for _, location in stack))
        if key not in self._sites:
            callers = [
                {"location": location, "model": _name_in(frame, model), "invocations": 0}
                for frame, location in stack
            ]
            counts = dict.fromkeys(("calls", "rows", "steps", "fed_again", "padded", "tokens"), 0)
            self._sites[key] = {
                **_described(model, arguments),
                **counts,
                "seconds": 0.0,
                "lengths": [],
                "method": method,
                "callers": callers,
            }
        site = self._sites[key]
        site["calls"] += 1
        for (frame, _), caller in zip(stack, site["callers"]):
            if frame.f_trace is None:
                frame.f_trace = _seen
                frame.f_trace_lines = False
                caller["invocations"] += 1
        return site

    @staticmethod
    def count(site: dict[str, Any], inputs: Inputs, is_a_step: bool) -> None:
        padded, tokens = inputs.padding
        site["rows"] += inputs.count
        site["padded"] += padded
        site["tokens"] += tokens
        if inputs.count > 1 and tokens and len(site["lengths"]) < _MOST_LENGTHS and not is_a_step:
            site["lengths"] += map(len, inputs.positions)
        site["steps"] += is_a_step
        site["fed_again"] += is_a_step and inputs.fed_back.shape[1] > 1

    def summary(self) -> list[dict[str, Any]]:
        sites = [dict(site) for site in self._sites.values()]
        for site in sites:
            site["is_sorted"] = _is_sorted(site.pop("lengths"))
        return sites


def _is_sorted(lengths: list[int]) -> bool:
    """Return whether the lengths mostly rise or fall. A job may sort by words or characters."""
    if len(lengths) < _FEWEST_LENGTHS:
        return False
    rows = torch.tensor([list(range(len(lengths))), lengths], dtype=torch.float64, device="cpu")
    return bool(torch.corrcoef(rows)[0, 1].abs() > _SORTED_CORRELATION)


def _described(model: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    modules = list(model.modules())
    config = getattr(model, "config", None)
    generation = arguments.get("generation_config") or getattr(model, "generation_config", None)

    def option(name: str) -> Any:
        return arguments.get(name, getattr(generation, name, None))

    attention = str(getattr(config, "_attn_implementation", None) or "")
    may_switch = getattr(model, "_supports_sdpa", False) and hasattr(
        model, "set_attn_implementation"
    )
    is_scripted = isinstance(model, torch.jit.ScriptModule)
    return {
        "accepts": parameter_names(model),
        "given": [name for name, value in arguments.items() if value is not None],
        "has_gradients": torch.is_grad_enabled()
        and any(weight.requires_grad for weight in model.parameters()),
        "has_hooks": any(each._forward_hooks or each._forward_pre_hooks for each in modules),
        "is_compiled": is_scripted or hasattr(model, "_orig_mod"),
        "convolves": any(isinstance(each, torch.nn.Conv2d) for each in modules),
        "has_batch_norms": any(
            isinstance(each, torch.nn.modules.batchnorm._BatchNorm) and not each.training
            for each in modules
        ),
        "may_use_onednn": torch.backends.mkldnn.is_available()
        and any(type(each).__name__ in ("Linear", "Conv1D") for each in modules),
        "may_use_sdpa": bool(may_switch and attention == "eager"),
        "samples": bool(option("do_sample")),
        "caches": option("use_cache") is not False,
        "may_use_static_cache": bool(getattr(model, "_can_compile_fullgraph", False))
        and not option("cache_implementation"),
    }


def _name_in(frame: FrameType, model: Any) -> str:
    """Return the shortest expression that gives the model in this frame, or an empty string."""
    used = {name: frame.f_globals.get(name) for name in frame.f_code.co_names}
    level = [(name, value) for name, value in {**used, **frame.f_locals}.items()]
    level = [(name, value) for name, value in level if name.isidentifier()]
    for _ in range(_DEEPEST_NAME):
        names = [name for name, value in level if value is model]
        if names:
            return min(names, key=lambda name: ("model" not in name, len(name)))
        level = [part for name, value in level for part in _parts(name, value)]
    return ""


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if type(value) is dict and len(value) < _MOST_ITEMS:
        yield from ((f"{name}[{key!r}]", part) for key, part in value.items() if type(key) is str)
    elif not isinstance(value, (type, type(sys))) and type(value).__dictoffset__:
        attributes = dict(vars(value))
        if isinstance(value, torch.nn.Module):
            attributes.update(value._modules)
        for key, part in attributes.items():
            if str(key).isidentifier() and not key.startswith("_"):
                yield f"{name}.{key}", part
            elif str(key).isdigit():
                yield f"{name}[{key}]", part
