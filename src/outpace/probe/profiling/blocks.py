"""Runs other versions of a block of the job's statements, on the values that it really gets.

Each version must give the same results and gradients, and draw as many random values. Then it is
timed against the original.
"""

from __future__ import annotations

import contextlib
import copy
import sys
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from time import perf_counter
from types import FrameType, FunctionType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from .. import device, locations

_MOST_SHAPES = 3
_TIMED_SECONDS = 0.1
_LONGEST_STALL_SECONDS = 2.0
_MOST_TIMINGS = 7
_FULL_TOLERANCE = 2e-4
_COARSE_TOLERANCE = 3e-2
"""For 16-bit results, and for gradients, which may be sums of millions of rounded terms."""


class BlockTrials:
    """Tries each block's versions when the job reaches it: see `diagnose.blocks.Block`."""

    def __init__(self, where: locations.Locations, blocks: list[Any], torch_device: Any) -> None:
        self._where = where
        self._trials = [_Trial(block, torch_device) for block in blocks]
        sys.settrace(self._trace)
        for frame in locations.frames(sys._getframe()):
            frame.f_trace = self._trace(frame, "call", None)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        file = (self._where.at(frame) or "").rpartition(":")[0]
        name = frame.f_code.co_name
        trials = [t for t in self._trials if (t.block["file"], t.block["function"]) == (file, name)]
        previous = 0

        def see_line(frame: FrameType, event: str, argument: Any) -> Any:
            nonlocal previous
            for trial in trials if event == "line" else ():
                if frame.f_lineno in trial.lines and previous not in trial.lines:
                    trial.enter(frame)
            previous = frame.f_lineno
            return see_line

        return see_line if trials else None

    def report(self) -> dict[str, Any]:
        sys.settrace(None)
        return {"blocks": [trial.report() for trial in self._trials]}


class _Trial:
    def __init__(self, block: dict[str, Any], torch_device: Any) -> None:
        self.block = block
        self.lines = range(block["first"], block["last"] + 1)
        self._device = torch_device
        self._calls: Counter[str] = Counter()
        self._saved: list[dict[str, float]] = [{} for _ in block["versions"]]
        self._problems: list[str | None] = [None for _ in block["versions"]]

    def enter(self, frame: FrameType) -> None:
        # A version may define one of the file's functions anew.
        visible = {
            name: value
            for name, value in {**frame.f_globals, **frame.f_locals}.items()
            if not (isinstance(value, FunctionType) and frame.f_globals.get(name) is value)
        }
        given = {name: visible[name] for name in self.block["reads"] if name in visible}
        shapes = [leaf.shape for leaf in tree_flatten(given)[0] if torch.is_tensor(leaf)]
        signature = repr((shapes, torch.is_grad_enabled()))
        is_new = signature not in self._calls and len(self._calls) < _MOST_SHAPES
        self._calls[signature] += 1
        if is_new and None in self._problems:
            with warnings.catch_warnings(), torch.random.fork_rng([]):
                warnings.simplefilter("ignore")
                self._compare(frame.f_globals, given, signature)

    def _compare(self, names: dict[str, Any], given: dict[str, Any], signature: str) -> None:
        modules = [m for m in tree_flatten(given)[0] if isinstance(m, torch.nn.Module)]
        # Only running statistics are kept, since a model's other buffers may be large.
        norms = [m for module in modules for m in module.modules() if "Norm" in type(m).__name__]
        buffers = {buffer: buffer.clone() for norm in norms for buffer in norm.buffers()}
        try:
            original = _Version(
                self.block["original"], self.block["results"], names, given, buffers
            )
            seconds = original.seconds(self._device, float("inf"))
            expected = original.evidence()
        except Exception as error:
            self._problems = [f"the original cannot run alone: {error!r}"] * len(self._problems)
            return
        for number, code in enumerate(self.block["versions"]):
            if self._problems[number]:
                continue
            try:
                version = _Version(code, self.block["results"], names, given, buffers)
                self._problems[number] = _difference(expected, version.evidence(), self._device)
                if not self._problems[number]:
                    self._saved[number][signature] = seconds - version.seconds(
                        self._device, seconds
                    )
            except Exception as error:
                self._problems[number] = repr(error)[:200]

    def report(self) -> list[dict[str, Any]]:
        """Return each version's problem, and the seconds that it saves in an update."""
        found = []
        for saved, problem in zip(self._saved, self._problems):
            tried = sum(self._calls[signature] for signature in saved)
            seconds = sum(self._calls[signature] * each for signature, each in saved.items())
            found.append(
                {
                    "problem": problem or (None if tried else "the block did not run"),
                    "saved_seconds": seconds * sum(self._calls.values()) / max(1, tried),
                }
            )
        return found


class _Version:
    """One version of the block, as a function of the values that it reads."""

    def __init__(
        self,
        code: dict[str, str],
        results: list[str],
        names: dict[str, Any],
        given: dict[str, Any],
        buffers: dict[Any, Any],
    ) -> None:
        body = textwrap.indent(f"{code['statements']}\nreturn [{', '.join(results)}]", " ")
        scope = dict(names)
        exec(f"{code['setup']}\ndef _block({', '.join(given)}):\n{body}", scope)
        self._function: Callable[..., Any] = scope["_block"]
        self._given = given
        self._buffers = buffers

    def _run(self) -> tuple[list[Any], list[Any]]:
        """Run the block on copies of its values, and return its results and their gradients."""
        leaves = []
        for buffer, first_value in self._buffers.items():
            if not torch.equal(buffer, first_value):
                buffer.data.copy_(first_value)

        def copied(thing: Any) -> Any:
            if isinstance(thing, torch.nn.Module):
                leaves.extend(thing.parameters())
            elif isinstance(thing, torch.nn.Parameter):
                leaves.append(thing)
            elif torch.is_tensor(thing):
                leaves.append(thing.detach().requires_grad_(thing.requires_grad))
                return leaves[-1].clone()
            elif type(thing).__name__ == "ndarray":
                return copy.copy(thing)
            return thing

        results = tree_flatten(self._function(**tree_map(copied, self._given)))[0]
        outputs = [each for each in results if torch.is_tensor(each) and each.requires_grad]
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        if not (outputs and leaves):
            return results, []
        seeds = [_weights_for(output) for output in outputs]
        found = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True, retain_graph=True)
        return results, list(found)

    def evidence(self) -> tuple[int, list[Any], list[Any]]:
        """Return how many random values the block draws, then what it gives with dropout fixed."""
        with _Draws() as draws:
            self._run()
        with _fixed_dropout():
            torch.manual_seed(0)
            results, gradients = self._run()
        return draws.count, results + [buffer.clone() for buffer in self._buffers], gradients

    def seconds(self, torch_device: Any, to_beat: float) -> float:
        times: list[float] = []
        while len(times) < 2 or (sum(times) < _TIMED_SECONDS and len(times) < _MOST_TIMINGS):
            device.synchronize(torch_device)
            started = perf_counter()
            self._run()
            device.synchronize(torch_device)
            times.append(perf_counter() - started)
            # One short timing may be a stall of the machine.
            if min(times) > 2 * to_beat and (len(times) > 1 or times[0] > _LONGEST_STALL_SECONDS):
                break
        return min(times)


def _weights_for(output: Any) -> Any:
    """Return a gradient for the output that differs along each dimension."""
    weights = output.new_ones(())
    for dimension, size in enumerate(output.shape):
        steps = torch.arange(size, device=output.device)
        weights = weights[..., None] * (1.5 + torch.sin(steps * (dimension + 1.7))).to(output.dtype)
    return weights.detach()


class _Draws(TorchDispatchMode):  # type: ignore[misc]
    count = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        # Attention and recurrent kernels have this tag even without dropout.
        is_a_kernel = any(word in func.__name__ for word in ("attention", "rnn"))
        if torch.Tag.nondeterministic_seeded in func.tags and not is_a_kernel:
            self.count += tree_flatten(output)[0][0].numel()
        return output


@contextlib.contextmanager
def _fixed_dropout() -> Iterator[None]:
    def scaled(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        return input * (1 - p / 2) if training else input

    real = torch.nn.functional.dropout
    torch.nn.functional.dropout = scaled
    try:
        yield
    finally:
        torch.nn.functional.dropout = real


def _difference(expected: Any, found: Any, torch_device: Any) -> str | None:
    if expected[0] != found[0]:
        return f"it draws {found[0]} random values, and the original {expected[0]}"
    tensors = [each for each in expected[1] if torch.is_tensor(each)]
    halves = any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors)
    is_coarse = halves or device.autocasts(torch_device.type) or torch_device.type != "cpu"
    tolerance = _COARSE_TOLERANCE if is_coarse else _FULL_TOLERANCE
    if len(expected[1]) != len(found[1]) or len(expected[2]) != len(found[2]):
        return "it gives another number of results"
    if not all(_is_close(*pair, tolerance, 0.0) for pair in zip(expected[1], found[1])):
        return "its results differ"
    # A gradient that is zero in exact arithmetic is rounding noise, of any relative size.
    floor = 0.01 * max((_size(each) for each in expected[2] if each is not None), default=0.0)
    if not all(_is_close(*pair, _COARSE_TOLERANCE, floor) for pair in zip(expected[2], found[2])):
        return "its gradients differ"
    return None


def _size(tensor: Any) -> float:
    return float(tensor.detach().to_dense().double().nan_to_num(0, 0, 0).norm())


def _is_close(ours: Any, theirs: Any, tolerance: float, floor: float) -> bool:
    if not (torch.is_tensor(ours) and torch.is_tensor(theirs)):
        plain = isinstance(ours, (int, float, str, type(None)))
        return type(ours) is type(theirs) and (not plain or ours == theirs)
    if (ours.shape, ours.dtype, ours.layout) != (theirs.shape, theirs.dtype, theirs.layout):
        return False
    ours, theirs = (each.detach().to_dense().double() for each in (ours, theirs))
    is_finite_alike = torch.equal(ours.isfinite(), theirs.isfinite())
    return is_finite_alike and _size(ours - theirs) <= tolerance * max(_size(ours), floor)
