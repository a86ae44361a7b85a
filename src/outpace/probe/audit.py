"""Records everything about each update of an audit run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import batches, channel, device, model, randomness, saves, schedule, sketch
from .calls import OutermostCalls
from .phases import Stopwatch

_COLLECTIVES = ("all_reduce", "all_gather", "all_gather_into_tensor", "reduce_scatter_tensor", "broadcast")


def _wrap(owner: Any, name: str, handler: Callable[..., Any]) -> Any:
    """Route `owner.name(...)` through `handler(original, ...)`, except while it is being compiled."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        return handler(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    return wrapper


class Auditor:
    def __init__(self, config: dict[str, Any]) -> None:
        self._config = config
        self._calls = OutermostCalls(self._enter_module, self._leave_module)
        self._watch = Stopwatch()
        self._model = model.Model()
        self._update = self._new_update()
        self._entry: Any = None
        self._prepared: set[int] = set()
        self._perturbed: set[int] = set()
        self._weighed: set[str] = set()
        self._autocast: set[tuple[str, str]] = set()
        self._loss_scale = 1.0
        self._first_step: int | None = None
        self._backward_calls = self._queued_batches = 0
        self._random_forward = self._random_backward = False
        self._flops: Any = None
        self._number = 1
        self._schedule: dict[str, Any] = {}

    @staticmethod
    def _new_update() -> dict[str, Any]:
        lists: dict[str, Any] = {"losses": [], "clips": [], "steps": []}
        return {"batch": batches.empty(), "gradients": {}, "weights": {}, "initial": {}, "random_state": None, **lists}

    def install(self) -> None:
        self._calls.install()
        _wrap(torch.autograd, "backward", self._backward)
        _wrap(torch.autocast, "__enter__", self._enter_autocast)
        _wrap(torch.amp.GradScaler, "scale", self._scale)
        _wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._next_batch)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            wrapper = _wrap(torch.nn.utils, name, functools.partial(self._clip, name))
            setattr(torch.nn.utils.clip_grad, name, wrapper)
        if torch.distributed.is_available():
            for name in (*_COLLECTIVES, "barrier"):
                _wrap(torch.distributed, name, self._timed("communication"))
        saves.listeners.append(lambda save: self._update["batch"]["saves"].append(save))
        if self._config["fixed_random"]:
            randomness.fix()

    @contextlib.contextmanager
    def _unobserved(self) -> Iterator[None]:
        with self._watch.during("probe"), torch.no_grad(), torch.utils._python_dispatch._disable_current_modes():
            yield

    def _timed(self, phase: str) -> Callable[..., Any]:
        def handler(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self._watch.current in ("data", "evaluation"):
                return original(*args, **kwargs)
            with self._watch.during(phase), self._calls.paused():
                return original(*args, **kwargs)

        return handler

    def _next_batch(self, original: Callable[..., Any], iterator: Any) -> Any:
        if torch.is_grad_enabled() and iterator._num_workers:
            self._queued_batches = max(self._queued_batches, iterator._num_workers * iterator._prefetch_factor)
        return self._timed("data")(original, iterator)

    def _enter_module(self, module: Any, args: Any, kwargs: Any) -> Any:
        first = next(module.parameters(), None)
        if first is None or first.is_meta:
            return None
        training = torch.is_grad_enabled()
        self._watch.device = first.device
        with self._unobserved():
            self._prepare(module, training)
            inputs = batches.find_input(args, kwargs)
            if training and inputs is not None and (self._entry is None or self._entry is module):
                self._entry = module
                batches.add(self._update["batch"], inputs, args, kwargs)
            state = device.random_state(first.device) if training else None
            self._update["random_state"] = self._update["random_state"] or state
        evaluated = None if training or inputs is None else (inputs, module.training)
        return self._watch.switch("forward" if training else "evaluation"), state, evaluated

    def _leave_module(self, token: Any, output: Any) -> None:
        if token is None:
            return
        before, state, evaluated = token
        # Until the backward pass the job is computing its loss, unless the model already has.
        after = "between" if any(t.requires_grad and not t.dim() for t in batches.outputs(output)) else "forward"
        self._watch.switch(after if self._watch.current == "forward" else before)
        with self._unobserved():
            if evaluated is not None:
                batches.add_evaluation(self._update["batch"], output, *evaluated)
            elif state and not self._random_forward:
                self._random_forward = state != device.random_state(self._watch.device)

    def _prepare(self, module: Any, training: bool) -> None:
        if training and id(module) not in self._prepared:
            self._prepared.add(id(module))
            if self._config["fixed_random"]:
                randomness.silence(module)
            self._perturb(list(module.parameters()))

    def _perturb(self, parameters: list[Any]) -> None:
        for parameter in parameters:
            if self._config["perturbation"] and id(parameter) not in self._perturbed:
                self._perturbed.add(id(parameter))
                sketch.perturb(parameter, self._config["perturbation"], seed=len(self._perturbed))

    def _backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._watch.current == "backward":  # reentrant recomputation
            return original(tensors, *args, **kwargs)
        self._backward_calls += 1
        if self._backward_calls == 1:
            channel.note(self._config, "backward")
        roots = [tensors] if torch.is_tensor(tensors) else list(tensors)
        losses = [root for root in roots if torch.is_tensor(root) and root.numel() == 1 and root.requires_grad]
        with self._unobserved():
            state = device.random_state(self._watch.device)
            self._update["losses"] += [float(device.local(loss)) / self._loss_scale for loss in losses]
        if losses and torch.distributed.is_available() and torch.distributed.is_initialized():
            losses[0].register_hook(self._await_last_gradient)
        self._watch.switch("backward")
        if self._flops:
            self._flops.in_backward = True
        try:
            with self._calls.paused():
                return original(tensors, *args, **kwargs)
        finally:
            if self._flops:
                self._flops.in_backward = False
            self._watch.switch("between")
            with self._unobserved():
                self._random_backward |= state != device.random_state(self._watch.device)

    def _await_last_gradient(self, gradient: Any) -> None:
        """Queued first, this runs before DDP waits for its buckets: what follows is exposed communication."""

        def computed() -> None:
            device.wait_for_stream(self._watch.device)
            self._watch.switch("communication", wait=False)

        torch.autograd.Variable._execution_engine.queue_callback(computed)

    def _enter_autocast(self, original: Callable[..., Any], context: Any) -> Any:
        if context._enabled and torch.is_grad_enabled():
            self._autocast.add((context.device, model.dtype_name(context.fast_dtype)))
        return original(context)

    def _scale(self, original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        self._loss_scale = scaler.get_scale()
        return original(scaler, *args, **kwargs)

    def _clip(self, name: str, original: Callable[..., Any], parameters: Any, *args: Any, **kw: Any) -> Any:
        with self._watch.during("optimizer"):
            norm = original(parameters, *args, **kw)
        limit = args[0] if args else kw.get("max_norm", kw.get("clip_value", 0))
        seen = None if norm is None else float(device.whole(norm))
        self._update["clips"].append({"kind": name, "limit": float(limit), "norm": seen})
        return norm

    def before_step(self, optimizer: Any, scale: Any) -> None:
        with self._unobserved():
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            self._watch.device = parameters[0].device
            self._model.learn(parameters)
            self._perturb(parameters)
            if self._first_step is None:
                self._first_step = model.steps_taken(optimizer)
            divisor = 1.0 if scale is None else float(scale)
            for name, parameter in self._trainable(optimizer):
                if name not in self._weighed:
                    self._weighed.add(name)
                    self._update["initial"][name] = channel.pack(sketch.fingerprint(device.whole(parameter)))
                if parameter.grad is not None and _is_fingerprinted(self._number):
                    values = sketch.fingerprint(device.whole(parameter.grad))
                    self._update["gradients"][name] = channel.pack(value / divisor for value in values)
            self._update["steps"] += self._model.rules(optimizer)
        self._watch.switch("optimizer")

    def after_step(self, optimizer: Any) -> None:
        self._watch.switch("between")
        with self._unobserved():
            for name, parameter in self._trainable(optimizer) if _is_fingerprinted(self._number) else ():
                self._update["weights"][name] = channel.pack(sketch.fingerprint(device.whole(parameter)))

    def skip_step(self) -> None:
        self._watch.switch("between")

    def _trainable(self, optimizer: Any) -> list[tuple[str, Any]]:
        parameters = [p for group in optimizer.param_groups for p in group["params"] if p.requires_grad]
        self._model.learn(parameters)
        return [(self._model.names[id(parameter)], parameter) for parameter in parameters]

    def end_update(self) -> dict[str, Any]:
        self._watch.switch("probe")
        if self._number == 1:
            self._schedule = schedule.read()
        if self._number == schedule.REHEARSED_UPDATE - 1 and self._config["rehearse"]:
            schedule.bring_forward()
        self._number += 1
        update, self._update, self._entry = self._update, self._new_update(), None
        if self._flops:
            self._flops.__exit__(None, None, None)
            update["flops"], self._flops = self._flops.total, None
        return {**update, "phases": self._watch.take()}

    def start_update(self) -> None:
        self._watch.switch("between")

    def obey(self, order: dict[str, Any]) -> dict[str, Any]:
        """The one further order: measure the device's peak, and count the next update's operations."""
        from . import flops

        peak = flops.matmul_peak(self._watch.device, getattr(torch, order["dtype"]))
        self._flops = flops.Counter().__enter__()
        return {"peak_flops": peak}

    def summary(self) -> dict[str, Any]:
        kind = self._watch.device.type
        return {
            **self._model.describe(),
            "first_step": self._first_step or 0,
            "random_forward": self._random_forward,
            "random_backward": self._random_backward,
            "queued_batches": self._queued_batches,
            "state": {name: channel.pack(sketch.fingerprint(tensor)) for name, tensor in self._model.other_state()},
            "schedule": self._schedule,
            "autocast": sorted({dtype for place, dtype in self._autocast if place == kind}),
            "tf32": _uses_tf32(kind, self._model.describe()["parameters"]),
        }


def _is_fingerprinted(number: int) -> bool:
    """Each of the first 255 updates, then 32 in every doubling. A weight update spans the gap before it."""
    return number < 256 or number % (1 << (number.bit_length() - 6)) == 0


def _uses_tf32(kind: str, parameters: dict[str, Any]) -> bool:
    if kind != "cuda" or torch.cuda.get_device_capability()[0] < 8:
        return False
    convolves = any(len(parameter["shape"]) > 3 for parameter in parameters.values())
    cudnn = getattr(torch.backends.cudnn, "conv", torch.backends.cudnn)
    for flags in [torch.backends.cuda.matmul] + [cudnn] * convolves:
        # torch 2.9 added `fp32_precision`, and refuses to read the old flag once a job has set the new one.
        precision = getattr(flags, "fp32_precision", None)
        if precision == "tf32" or (precision is None and flags.allow_tf32):
            return True
    return False
