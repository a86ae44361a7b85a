"""Follows every value through one update, to find repeated work, waits and live memory.

Values are numbered. The same operator on the same numbers gives the same number, so a repeat is
found without reading the data.
"""

from __future__ import annotations

import functools
import itertools
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable
from time import perf_counter
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten

from .. import device, locations
from ..models.model import dtype_name
from .compile_targets import CompileTargets
from .loops import Loops
from .nesting import Nesting
from .tokens import Tokens

_WAITING_OPERATORS = {"nonzero", "masked_select", "_unique2", "equal"}
_WAITING_METHODS = {"tolist", "cpu", "numpy"}
_SCALAR_READS = {"item": "item", "__format__": "format", "__index__": "int"}
_SCALAR_READS.update({f"__{name}__": name for name in ("bool", "int", "float")})
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "mkldnn_rnn_layer", "_cudnn_rnn"}
_BLANKS = {"zeros", "ones", "full"}
"""Operators whose results are mostly made to be written into, so a second call is no repeat."""
_UNDEFINED = ("empty", "new_empty", "lift_fresh")
_COPYING = {"repeat", "repeat_interleave", "tile", "index_select", "__getitem__"}
_PASSING_ON = {"cat", "clone", "stack"}
_LEAST_COPIED_BYTES = 1 << 18


class _Value:
    def __init__(self, number: int, on_device: bool) -> None:
        self.number = number
        self.on_device = on_device
        """Whether it derives from the weights, and so would be on the device in a GPU job."""
        self.is_constant = False
        """Whether it derives only from sizes and Python numbers."""
        self.is_copies = False
        """Whether it mostly repeats a smaller tensor."""


class _Methods(TorchFunctionMode):  # type: ignore[misc]
    """Sees the waits for the device that reach no operator when the tensor is on the CPU."""

    def __init__(self, flow: DataflowWatcher) -> None:
        super().__init__()
        self._flow = flow
        self.latest = ""
        """The torch function that the job called last."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self.latest = name
        if name == "backward":
            self._flow.loops.see_backward(sys._getframe())
        to_the_host = name == "to" and any(
            type(argument) is str and argument == "cpu" for argument in args
        )
        if (name in _WAITING_METHODS or (to_the_host and self._flow.may_move)) and args:
            self._flow.see_wait(name, args[0])
        return func(*args, **(kwargs or {}))


class DataflowWatcher(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True

    def __init__(
        self, where: locations.Locations, torch_device: Any, resident: Iterable[Any]
    ) -> None:
        super().__init__()
        self._where = where
        self._device = torch_device
        self._numbers = itertools.count()
        self._values: dict[int, _Value] = {}
        self._results: dict[Any, tuple[list[int], list[int]]] = {}
        self._lines: dict[str, dict[str, Any]] = defaultdict(
            lambda: {
                "seconds": 0.0,
                "repeated_seconds": 0.0,
                "times": 1,
                "callers": [],
                "largest_bytes": 0,
                "calls": 0,
                "is_constant": True,
                "constant_seconds": 0.0,
                "copies_seconds": 0.0,
                "copied_bytes": 0,
            }
        )
        self._active: set[str] = set()
        self._waits: Counter[tuple[str, str]] = Counter()
        self._formats: Counter[tuple[str, str, str, bool]] = Counter()
        self._seconds: dict[str, float] = defaultdict(float)
        self._peaks: dict[str, int] = defaultdict(int)
        self._live_bytes = 0
        self._reductions = 0
        self._autocast = False
        self._called_at = ""
        self._backward_passes: set[int] = set()
        self.targets = CompileTargets(where)
        self.loops = Loops(where)
        self._tokens = Tokens(where)
        self._inference: dict[str, dict[str, Any]] = {}
        for tensor in resident:
            self._value(device.local(tensor)).on_device = True
        self._nesting = Nesting(self._enter_module, self._leave_module)
        self._methods = _Methods(self).__enter__()
        self._synchronize = torch.cuda.synchronize
        torch.cuda.synchronize = self._see_synchronize
        self.__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        frame = sys._getframe().f_back  # none on autograd's own thread
        if locations.in_a_hook(frame) or not hasattr(func, "_schema"):  # such as FlexAttention
            return func(*args, **(kwargs or {}))
        started = perf_counter()
        output = func(*args, **(kwargs or {}))
        device.wait_for_stream(self._device)
        seconds = perf_counter() - started
        with torch._C.DisableTorchFunction():
            self._see(func, args, kwargs or {}, output, seconds, frame)
        return output

    def _see(
        self, func: Any, args: Any, kwargs: dict[str, Any], output: Any, seconds: float, frame: Any
    ) -> None:
        name = func._overloadpacket.__name__
        stack = self._where.of(frame)
        phase = "backward" if torch._C._current_graph_task_id() != -1 else locations.phase(frame)
        self._active.update(stack)
        self._backward_passes.add(torch._C._current_graph_task_id())
        self._seconds["recompute" if locations.recomputing(frame) else "other"] += seconds
        arguments = tree_flatten((args, kwargs))[0]
        outputs = [tensor for tensor in tree_flatten(output)[0] if _is_plain(tensor)]
        times = self._number(func, arguments, [*_written(func, args, kwargs)], outputs)
        self._peaks[phase] = max(self._peaks[phase], self._live_bytes)
        if name == "embedding_dense_backward" and _is_plain(args[0]):
            self._tokens.see_table_gradient(*args[:3])
        if not stack or phase in ("backward", "optimizer"):
            return
        if func.namespace == "c10d":
            self._waits[stack[0], "collective"] += 1
        elif name in _WAITING_OPERATORS:
            self.see_wait(name, arguments[0])
        elif name == "_local_scalar_dense":
            self._see_scalar_read(arguments[0], frame)
        elif name == "index" and any(
            _is_plain(index) and index.dtype == torch.bool for index in arguments[1:]
        ):
            self.see_wait("x[mask]", arguments[0])
        line = self._lines[stack[0]]
        line["seconds"] += seconds
        line["calls"] += 1
        self._see_origin(line, func, arguments, outputs, seconds)
        if phase != "data":
            self.loops.see_operator(name, frame)
        if torch.is_grad_enabled() and all(map(_is_plain, filter(torch.is_tensor, args))):
            self._tokens.see(name, args, outputs, frame)
        line["largest_bytes"] = max(
            [line["largest_bytes"], *(t.numel() * t.element_size() for t in outputs)]
        )
        if times > 1 and name.replace("new_", "").replace("_like", "") not in _BLANKS:
            line["repeated_seconds"] += seconds
            line["times"] = max(line["times"], times)
            line["callers"] = sorted({*line["callers"], *stack[1:2]})[:4]
        floats = [tensor for tensor in outputs if tensor.is_floating_point() and tensor.dim()]
        if floats and self._nesting.current and self._value(floats[0]).on_device:
            dtype = dtype_name(floats[0].dtype)
            self._formats[self._nesting.current, stack[0], dtype, name in _PRODUCTS] += 1

    def _see_origin(
        self, line: Any, func: Any, arguments: list[Any], outputs: list[Any], seconds: float
    ) -> None:
        """Mark the results that are constants or copies, and add their time to the line's."""
        name = func._overloadpacket.__name__
        tensors = list(filter(_is_plain, arguments))
        inputs = [self._value(tensor) for tensor in tensors]
        only_its_shape = name.endswith("_like") or name.startswith("new_")
        is_known = name != "lift_fresh" and torch.Tag.nondeterministic_seeded not in func.tags
        is_constant = is_known and (only_its_shape or all(value.is_constant for value in inputs))
        has_copies = any(value.is_copies for value in inputs)
        line["is_constant"] &= is_constant
        if is_constant and "empty" not in name and any(output.dim() for output in outputs):
            line["constant_seconds"] += seconds
        for output in outputs if not func.is_view else ():
            value = self._value(output)
            value.is_constant = is_constant
            size = output.untyped_storage().nbytes()
            smaller = tensors and 3 * tensors[0].untyped_storage().nbytes() <= size
            if self._methods.latest in _COPYING and smaller and size >= _LEAST_COPIED_BYTES:
                line["copied_bytes"] = max(line["copied_bytes"], size)
                value.is_copies = has_copies = True
            else:
                value.is_copies = has_copies and name in _PASSING_ON
        line["copies_seconds"] += seconds if has_copies else 0.0

    def _number(
        self, func: Any, arguments: list[Any], written: list[Any], outputs: list[Any]
    ) -> int:
        """Number the results, and return how many times this same computation has been done."""
        inputs = [self._value(tensor) for tensor in arguments if _is_plain(tensor)]
        results = [
            value
            for value in map(self._value, outputs)
            if not any(value is given for given in inputs)
        ]
        results += map(self._value, written)
        if not results:
            return 1  # a view
        key = (func, *map(self._describe, arguments))
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        unknown = is_random or func.__name__.startswith(_UNDEFINED)
        fresh = ([next(self._numbers) for _ in results], [0])
        numbers, count = fresh if unknown else self._results.setdefault(key, fresh)
        on_device = any(value.on_device for value in inputs)
        for value, number in zip(results, numbers):
            value.number = number
            value.on_device = on_device
        count[0] += 1
        return count[0]

    def _describe(self, argument: Any) -> Any:
        if _is_plain(argument):
            layout = argument.storage_offset(), argument.shape, argument.stride(), argument.dtype
            return self._value(argument).number, layout
        return next(self._numbers) if torch.is_tensor(argument) else repr(argument)

    def _value(self, tensor: Any) -> _Value:
        storage = tensor.untyped_storage()
        if id(storage) not in self._values:
            size = storage.nbytes() if tensor.device == self._device else 0
            self._values[id(storage)] = _Value(next(self._numbers), tensor.requires_grad)
            self._live_bytes += size
            weakref.finalize(storage, self._forget, id(storage), size)
        return self._values[id(storage)]

    def _forget(self, key: int, size: int) -> None:
        del self._values[key]
        self._live_bytes -= size

    @property
    def may_move(self) -> bool:
        """Return whether `to("cpu")` is a transfer. In a CPU job it is mostly `to(device)`."""
        return bool(self._device.type != "cpu")

    def see_wait(self, kind: str, tensor: Any) -> None:
        frame = sys._getframe(1)
        if (
            not _is_plain(tensor)
            or locations.in_a_hook(frame)
            or locations.phase(frame) in ("data", "optimizer")
        ):
            return
        if tensor.device == self._device and (
            self._device.type != "cpu" or self._value(tensor).on_device
        ):
            self._waits[self._where.nearest(frame), kind] += 1
            self._active.update(self._where.of(frame))

    def _see_scalar_read(self, tensor: Any, frame: Any) -> None:
        """Record the read of a scalar as a wait, named after the function that the job called.

        Some functions, such as `one_hot`, read values only on the CPU, so those reads do not count.
        """
        called = self._methods.latest
        inner = itertools.takewhile(
            lambda outer: not self._where.at(outer), locations.frames(frame)
        )
        if any(locations.in_torch(outer, "distributions/") for outer in inner):
            self.see_wait("validate_args", tensor)
        elif called in _SCALAR_READS or self._device.type != "cpu":
            self.see_wait(_SCALAR_READS.get(called, called), tensor)

    def _see_synchronize(self, *args: Any, **kwargs: Any) -> None:
        if not locations.in_probe(sys._getframe(1)):
            self._waits[self._where.nearest(sys._getframe(1)), "synchronize"] += 1
        self._synchronize(*args, **kwargs)

    def _enter_module(self, name: str, module: Any, args: Any) -> None:
        self._autocast |= device.autocasts(self._device.type)
        if not self._nesting.current and not (module.training and torch.is_grad_enabled()):
            self._see_inference(module, args)
        if not torch.is_grad_enabled():
            return
        self.targets.see_call(module, sys._getframe(), outermost=not self._nesting.current)
        if getattr(module, "require_backward_grad_sync", False):
            self._reductions += 1
            self._called_at = self._where.nearest(sys._getframe())

    def _leave_module(self, name: str, module: Any, output: Any) -> None:
        """Forget a call in evaluation mode if a backward pass goes through it after all."""
        self._tokens.see_output(module, output, outermost=not self._nesting.current)
        if not (self._nesting.current or module.training):
            location = self._where.nearest(sys._getframe())
            if (call := self._inference.get(location)) is not None:
                call["returns_rows"] = _is_plain(output) and output.shape[:1] == (call["rows"],)
            for tensor in tree_flatten(output)[0]:
                if torch.is_tensor(tensor) and tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(functools.partial(self._see_training, location))

    def _see_training(self, location: str, gradients: Any) -> None:
        self._inference.pop(location, None)

    def _see_inference(self, module: Any, args: Any) -> None:
        if next(module.parameters(), None) is not None:
            location = self._where.nearest(sys._getframe())
            found = self._inference.setdefault(location, {"location": location, "count": 0})
            found["count"] += 1
            found["rows"] = next((len(each) for each in args if _is_plain(each) and each.dim()), 1)
            trainable = any(parameter.requires_grad for parameter in module.parameters())
            found["has_gradients"] = torch.is_grad_enabled() and trainable

    def report(self) -> dict[str, Any]:
        self.__exit__(None, None, None)
        self._methods.__exit__(None, None, None)
        self._nesting.close()
        torch.cuda.synchronize = self._synchronize
        return {
            "lines": dict(self._lines),
            "active": sorted(self._active),
            "waits": [
                {"location": location, "kind": kind, "count": n}
                for (location, kind), n in self._waits.items()
            ],
            "formats": [
                {
                    "module": module,
                    "location": location,
                    "dtype": dtype,
                    "product": product,
                    "count": n,
                }
                for (module, location, dtype, product), n in self._formats.items()
            ],
            "recompute_share": self._seconds["recompute"] / (sum(self._seconds.values()) or 1.0),
            "peak_bytes": dict(self._peaks),
            # An evaluation with gradients on has no backward pass, and so reduces nothing.
            "reductions": min(self._reductions, len(self._backward_passes - {-1})),
            "reduced_at": self._called_at,
            "autocast": self._autocast,
            "loops": self.loops.report(),
            "inference": list(self._inference.values()),
            **self._tokens.report(),
        }


def _is_plain(thing: Any) -> bool:
    plain = type(thing) in (torch.Tensor, torch.nn.Parameter)
    return plain and thing.layout == torch.strided and not thing.is_nested


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> Iterable[Any]:
    for index, formal in enumerate(func._schema.arguments):
        if formal.alias_info is not None and formal.alias_info.is_write:
            given = args[index] if index < len(args) else kwargs.get(formal.name)
            yield from filter(_is_plain, tree_flatten(given)[0])
