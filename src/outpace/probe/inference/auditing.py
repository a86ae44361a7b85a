"""Collects the evidence of an inference script: each sample's output, and each generated token."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .. import patching
from . import rows
from .generating import Generations
from .sites import Sites
from .weights import Weights

_MOST_ROWS = 200_000
"""A job with more samples is judged on a slice, however quick it is."""
_SEARCHING = ("assistant_model", "prompt_lookup_num_tokens")


@dataclass
class _Call:
    model: Any
    method: str
    inputs: rows.Inputs
    site: dict[str, Any]
    is_a_step: bool
    started_at: float


class _Thread(threading.local):
    generations: Generations | None = None
    is_choosing = False
    """Whether `generate` runs and chooses one token at a time."""


class Auditor:
    def __init__(
        self,
        config: dict[str, Any],
        plan: dict[str, Any],
        write: Callable[..., None],
        clock: Callable[[], float],
    ) -> None:
        self._plan = plan
        self._write = write
        self._clock = clock
        self._sites = Sites(config)
        self._weights = Weights(plan["perturbation"])
        self._thread = _Thread()
        self._all_generations: list[Generations] = []
        self._unseen_keys = set(plan["coverage"]["keys"]) if plan["coverage"] else set()
        self._rows = 0
        self._unfinished_rows = 0

    def install(self, is_in_a_call: Callable[[], bool], guarded: Callable[..., Any]) -> None:
        self._weights.install()

        def choosing(name: str) -> Callable[..., Any]:
            def handler(choose: patching.Original, /, *args: Any, **kwargs: Any) -> Any:
                result = choose(*args, **kwargs)
                if is_in_a_call() and not self._thread.is_choosing:
                    return result
                return guarded(self._chosen)(name, args, kwargs, result)

            return handler

        for owner in (torch, torch.Tensor):
            for name in ("argmax", "max", "topk", "multinomial"):
                patching.wrap_unless_compiling(owner, name, choosing(name))

    def _chosen(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
        """Pass on a call that picks one entry of each row of scores, and return its result."""
        generations = self._thread.generations
        scores: Any = args[0] if args else kwargs.get("input")
        if generations is None or not (torch.is_tensor(scores) and scores.is_floating_point()):
            return result
        if name in ("max", "topk") and (self._thread.is_choosing or torch.is_tensor(result)):
            return result
        chosen = result if torch.is_tensor(result) else result[1]
        if name == "multinomial":
            axis: Any = -1
        elif name == "topk":
            axis = args[2] if len(args) > 2 else kwargs.get("dim", -1)
        else:
            axis = args[1] if len(args) > 1 else kwargs.get("dim", kwargs.get("axis"))
        is_one_a_row = scores.dim() and chosen.numel() * scores.shape[-1] == scores.numel()
        if not is_one_a_row or axis not in (None, -1, scores.dim() - 1):
            return result
        with torch.autocast(scores.device.type, enabled=False):
            forced = generations.choose(scores, chosen, name == "multinomial")
        return forced if torch.is_tensor(result) else type(result)((result[0], forced))

    @property
    def _generations(self) -> Generations:
        if self._thread.generations is None:
            self._thread.generations = Generations(self._plan, self._write)
            self._all_generations.append(self._thread.generations)
        return self._thread.generations

    @property
    def _steps(self) -> int:
        return sum(generations.steps for generations in self._all_generations)

    def before(
        self, model: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Call:
        plain = getattr(model, "_orig_mod", model)
        if method == "generate":
            arguments = {"inputs": args[0] if args else None, **kwargs}
        else:
            arguments = rows.named_arguments(plain, args, kwargs)
        inputs = rows.Inputs(plain, arguments)
        site = self._sites.see(model, method, arguments)
        is_a_step = method == "forward" and self._generations.continues(inputs)
        if not (is_a_step or (method == "forward" and self._generations.goes_on_through(inputs))):
            ends = kwargs.get("eos_token_id")
            given = set(torch.as_tensor(ends).flatten().tolist()) if ends is not None else None
            ends = given or rows.token_ids(plain, "eos_token_id")
            self._generations.begin(inputs, ends, in_generate=method == "generate")
        beams = kwargs.get("num_beams") or getattr(
            kwargs.get("generation_config") or getattr(plain, "generation_config", None),
            "num_beams",
            None,
        )
        searches = (beams or 1) > 1 or any(kwargs.get(name) for name in _SEARCHING)
        self._thread.is_choosing = method == "generate" and not searches
        self._weights.before_a_call(model)
        self._unfinished_rows = max(1, inputs.count)
        return _Call(model, method, inputs, site, is_a_step, self._clock())

    def after(self, call: _Call, returned: Any) -> None:
        self._thread.is_choosing = False
        self._unfinished_rows = 0
        call.site["seconds"] += self._clock() - call.started_at
        self._sites.count(call.site, call.inputs, call.is_a_step)
        self._weights.after_a_call(call.model)
        if call.is_a_step:
            self._write(calls=1, step=True)
            return
        samples = []
        if call.method == "generate":
            keys = call.inputs.keys
            sequences = getattr(returned, "sequences", returned)
            self._generations.finish_generate(sequences, call.site["samples"])
        else:
            samples = call.inputs.samples(returned)
            keys = [sample["key"] for sample in samples]
        self._rows += len(keys)
        self._unseen_keys.difference_update(keys)
        self._write(calls=1, rows=len(keys), samples=samples)

    @property
    def has_seen_enough(self) -> bool:
        """Whether the job has done all that a stopped baseline did, or never will."""
        wanted = self._plan["coverage"]
        if self._rows > (self._plan["most_rows"] or self._rows):
            return True
        if not wanted:
            return False
        has_counts = self._rows >= wanted["rows"] and self._steps >= wanted["steps"]
        return has_counts and not self._unseen_keys

    @property
    def is_full(self) -> bool:
        return self._rows > _MOST_ROWS

    def finish(self, is_cut: bool) -> dict[str, Any]:
        for generations in self._all_generations:
            generations.finish(is_cut)
        return {
            "sites": self._sites.summary(),
            "formats": sorted(self._weights.formats),
            "drops_out": self._weights.drops_out,
            "steps": self._steps,
            "unfinished_rows": self._unfinished_rows if is_cut else 0,
        }
