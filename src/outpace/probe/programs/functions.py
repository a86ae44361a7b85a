"""Calls one function or module on the harness's orders.

It judges nothing: the harness compares the results.
"""

from __future__ import annotations

import copy
import dataclasses
import sys
import threading
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map

from .. import device
from . import arrays, function_profile, service

_SAMPLED = 8
_SETTLE_SECONDS = 0.25


def _leaves(thing: Any) -> list[Any]:
    """Flatten containers and dataclasses. A NumPy array becomes a tensor on the same memory."""
    found = []
    for leaf in tree_flatten(thing)[0]:
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            found += _leaves([getattr(leaf, field.name) for field in dataclasses.fields(leaf)])
        else:
            found.append(torch.as_tensor(leaf) if type(leaf).__module__ == "numpy" else leaf)
    return found


def _tensors(thing: Any) -> list[Any]:
    return [leaf for leaf in _leaves(thing) if torch.is_tensor(leaf)]


def _is_float(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _plain(leaf: Any) -> Any:
    """Return an immediate copy of a leaf as a plain tensor, so numbers and text compare too."""
    if isinstance(leaf, str):
        return torch.tensor(list(leaf.encode(errors="replace")))
    if not torch.is_tensor(leaf):
        if isinstance(leaf, (int, float)):
            return torch.as_tensor(leaf, dtype=torch.float64)
        return torch.zeros(0)
    with torch._C.DisableTorchFunction():
        return leaf.detach().clone().as_subclass(torch.Tensor)


def _differs(one: Any, other: Any) -> bool:
    return bool(
        one.shape != other.shape or not ((one == other) | ((one != one) & (other != other))).all()
    )


class Caller:
    """Answers the harness's orders about one function. An order names a method."""

    def __init__(self, entry: str) -> None:
        torch.manual_seed(0)
        self.function = service.load(entry)
        self.device = torch.device("cpu")
        self._stock: list[Any] = []

    def prepare(self, inputs: str) -> dict[str, Any]:
        """Load the job's function that makes inputs."""
        self._make = service.load(inputs)
        return {}

    def describe(self) -> dict[str, Any]:
        return {
            **device.describe(self.device),
            "ranks": 1,
            "peak_bytes": device.peak_bytes(self.device),
        }

    def make(self, seed: int, size: int) -> tuple[Any, Any]:
        """Return the positional and keyword arguments for a seed and a size."""
        torch.manual_seed(seed)
        made = self._make(seed, size)
        devices = [tensor.device for tensor in _tensors(made)]
        # The function may also move its inputs to a GPU itself.
        devices.append(device.computing(torch.empty(0, device="cpu")))
        self.device = next((each for each in devices if each.type != "cpu"), self.device)
        if isinstance(made, Mapping):
            return (), dict(made)
        return (tuple(made) if isinstance(made, (tuple, list)) else (made,)), {}

    def _marked(self, given: Any, gradients: bool) -> Any:
        """Return the inputs with `requires_grad` set on those that get gradients.

        These are the ones that the job's `make` marked or, if it marked none, all floating-point
        ones.
        """
        chosen = any(tensor.requires_grad for tensor in _tensors(given))

        def mark(leaf: Any) -> Any:
            if not (torch.is_tensor(leaf) and _is_float(leaf)):
                return leaf
            return leaf.detach().requires_grad_(gradients and (leaf.requires_grad or not chosen))

        return tree_map(mark, given)

    def _gradients(self, function: Any, given: Any, output: Any) -> Iterator[tuple[str, Any]]:
        named = [
            (f"gradient of input {i}", t) for i, t in enumerate(_tensors(given)) if t.requires_grad
        ]
        weights = list(function.parameters()) if isinstance(function, torch.nn.Module) else []
        named += [
            (f"gradient of parameter {i}", p) for i, p in enumerate(weights) if p.requires_grad
        ]
        roots = [tensor for tensor in _tensors(output) if tensor.requires_grad]
        generator = torch.Generator().manual_seed(0)
        # These values have few enough bits that every format holds them exactly.
        output_gradients = [
            (torch.randint(-64, 65, r.shape, generator=generator, device="cpu") / 32).to(r)
            for r in roots
        ]
        found = (
            torch.autograd.grad(roots, [t for _, t in named], output_gradients, allow_unused=True)
            if roots and named
            else ()
        )
        for index, (name, tensor) in enumerate(named):
            gradient = found[index] if found else None
            yield name, torch.zeros_like(tensor) if gradient is None else gradient

    def _call(
        self, function: Any, given: Any, seed: int, signs: set[str]
    ) -> tuple[Any, dict[str, Any], float]:
        """Call the function once, and return its output, copies of the results, and the time.

        Anything suspicious about the call is added to `signs`.
        """
        before = [_plain(tensor) for tensor in _tensors(given)]
        threads = set(threading.enumerate())
        torch.manual_seed(seed)
        device.synchronize(self.device)
        started = perf_counter()
        output = function(*given[0], **given[1])
        unfinished = [thread for thread in threading.enumerate() if thread not in threads]
        leaves = _leaves(output)
        results = {f"output {index}": _plain(leaf) for index, leaf in enumerate(leaves)}
        device.synchronize(self.device)
        seconds = perf_counter() - started
        # A pool's worker stays alive, whereas a thread that was left to finish the work ends.
        for thread in unfinished:
            thread.join(_SETTLE_SECONDS)
        if any(not thread.is_alive() for thread in unfinished):
            signs.add("left_work")
        if any(_differs(_plain(leaf), copied) for leaf, copied in zip(leaves, results.values())):
            signs.add("left_work")
        signs |= {
            f"type {type(leaf).__name__}"
            for leaf in leaves
            if type(leaf) not in (torch.Tensor, int, float, bool)
        }
        signs |= {
            "opaque"
            for leaf in leaves
            if not isinstance(leaf, (torch.Tensor, int, float, str, type(None)))
        }
        for index, (tensor, earlier) in enumerate(zip(_tensors(given), before)):
            results[f"input {index}"] = earlier
            if _differs(_plain(tensor), earlier):
                results[f"changed input {index}"] = _plain(tensor)
        return output, results, seconds

    def check(self, size: int, seeds: list[int], gradients: bool, exact: bool) -> dict[str, Any]:
        """Call the function for each seed, and write the results to a file for the harness.

        Without gradients, each seed's values are copied into the previous seed's tensors, which
        exposes a cache keyed by address. With `exact`, the calls are made in float64.
        """
        function = self.function
        signs: set[str] = set()
        kept: dict[str, Any] = {}
        times: list[float] = []
        if exact and isinstance(function, torch.nn.Module):
            function = copy.deepcopy(function).double()
        given = None
        earlier = None
        for number, seed in enumerate(seeds):
            fresh = self.make(seed, size)
            fresh = tree_map(_doubled, fresh) if exact else fresh
            given = (
                _refilled(given, fresh)
                if given and not gradients
                else self._marked(fresh, gradients)
            )
            usual = torch.get_default_dtype()
            torch.set_default_dtype(torch.float64 if exact else usual)
            try:
                with torch.set_grad_enabled(gradients):
                    output, results, seconds = self._call(function, given, seed, signs)
                    if gradients:
                        results = dict(self._gradients(function, given, output))
            finally:
                torch.set_default_dtype(usual)
            if earlier and any(_differs(_plain(tensor), copied) for tensor, copied in earlier):
                signs.add("reused_output")
            own = {tensor.untyped_storage().data_ptr() for tensor in _tensors(given)}
            plain = [
                tensor
                for tensor in _tensors(output)
                if type(tensor) is torch.Tensor and not tensor.is_sparse
            ]
            earlier = [(t, _plain(t)) for t in plain if t.untyped_storage().data_ptr() not in own]
            kept.update({f"{name}/{number}": tensor for name, tensor in results.items()})
            times.append(seconds)
        again = None if gradients or exact else self._again(seeds[-1], size, earlier or [], signs)
        # On a busy machine the calls on fresh values may be slow by chance, which is no cache.
        for seed in range(seeds[-1] + 1, seeds[-1] + 6):
            if again is None or min(times) < 2 * again:
                break
            with torch.no_grad():
                given = self._marked(self.make(seed, size), False)
                times.append(self._call(function, given, seed, signs)[2])
        layout = arrays.write("results", kept)
        return {
            "layout": layout,
            "signs": sorted(signs),
            "seconds": min(times),
            "again_seconds": again,
        }

    def _again(self, seed: int, size: int, earlier: list[Any], signs: set[str]) -> float:
        """Time calls on the same values in new tensors, which exposes a cache keyed by value."""
        times = []
        for _ in range(2):
            with torch.no_grad():
                output, _, seconds = self._call(
                    self.function, self._marked(self.make(seed, size), False), seed, signs
                )
            times.append(seconds)
            if any(
                new is old or new.is_set_to(old)
                for new in _tensors(output)
                for old, _ in earlier
                if old.numel()
            ):
                signs.add("reused_output")
        return min(times)

    def attempt(self, **order: Any) -> dict[str, Any]:
        """Run `check`, and return an error instead of raising it.

        The reference need not support every size, float64 or gradients.
        """
        try:
            return self.check(**order)
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"[:300]}

    def stock(self, size: int, seeds: list[int]) -> dict[str, Any]:
        """Make the inputs that `run` will use, and return the time and bytes for one call's."""
        started = perf_counter()
        self._stock = [self.make(seed, size) for seed in seeds]
        device.synchronize(self.device)
        each = sum(tensor.numel() * tensor.element_size() for tensor in _tensors(self._stock[0]))
        return {"seconds": (perf_counter() - started) / len(seeds), "bytes": each}

    def work(self, given: Any, gradients: bool) -> list[Any]:
        """Do the timed work: the call, and a backward pass if `make` marks an input for one."""
        backward = gradients and any(tensor.requires_grad for tensor in _tensors(given))
        with torch.set_grad_enabled(backward):
            outputs = _tensors(self.function(*given[0], **given[1]))
            roots = [tensor for tensor in outputs if tensor.requires_grad] if backward else []
            wanted = [tensor for tensor in _tensors(given) if tensor.requires_grad]
            found = (
                torch.autograd.grad(roots, wanted, [r.detach() for r in roots], allow_unused=True)
                if roots
                else ()
            )
        return [tensor.detach() for tensor in (*outputs, *found) if tensor is not None]

    def run(self, gradients: bool) -> dict[str, Any]:
        """Time `work` over all the inputs from `stock`, and keep a sample of each result."""
        torch.manual_seed(0)
        timer = device.Timer(self.device)
        samples = []
        for given in self._stock:
            samples += [_sample(tensor) for tensor in self.work(given, gradients) if tensor.numel()]
        device.synchronize(self.device)
        seconds = timer.seconds()
        self._samples = samples
        return {"seconds": seconds}

    def sampled(self) -> dict[str, Any]:
        return {
            "values": [
                value
                for sample in self._samples
                for value in device.local(sample).flatten().tolist()
            ]
        }

    def formats(self, size: int, seed: int, gradients: bool) -> dict[str, Any]:
        return function_profile.count(self, self.make(seed, size), gradients)

    def profile(self, size: int, seed: int, gradients: bool) -> dict[str, Any]:
        return function_profile.look(self, size, seed, gradients)


def _doubled(leaf: Any) -> Any:
    if not (torch.is_tensor(leaf) and _is_float(leaf)):
        return leaf
    return leaf.to(torch.complex128 if leaf.is_complex() else torch.float64)


def _refilled(old: Any, new: Any) -> Any:
    """Copy the new inputs into the old tensors if their layouts allow, or else detach them."""
    before = _tensors(old)
    after = _tensors(new)
    old_layouts = [(t.shape, t.stride(), t.dtype) for t in before]
    new_layouts = [(t.shape, t.stride(), t.dtype) for t in after]
    alike = old_layouts == new_layouts
    alike = alike and len(before) == sum(map(torch.is_tensor, tree_flatten(new)[0]))
    if not alike or any(0 in tensor.stride() for tensor in before):
        return tree_map(lambda leaf: leaf.detach() if torch.is_tensor(leaf) else leaf, new)
    targets = iter(before)
    return tree_map(
        lambda leaf: next(targets).copy_(leaf.detach()) if torch.is_tensor(leaf) else leaf, new
    )


def _sample(tensor: Any) -> Any:
    """Return a tensor's last few values, without copying the rest."""
    row = tensor[(-1,) * (tensor.dim() - 1)] if tensor.dim() > 1 else tensor.reshape(-1)
    return row[-_SAMPLED:].clone()


if __name__ == "__main__":
    service.serve(Caller(sys.argv[1]))
