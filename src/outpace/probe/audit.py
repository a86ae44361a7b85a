"""Records everything about each update of an audit run."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import (
    batches,
    channel,
    device,
    engines,
    lifting,
    model,
    pipelines,
    quantised,
    randomness,
    saves,
    schedule,
    sketch,
    steering,
)
from .calls import OutermostCalls
from .engines import Engine
from .formats import Formats
from .loaders import Workers
from .phases import Stopwatch
from .undecided import UndecidedCall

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
        self._lifted: set[int] = set()
        self._perturbed: set[int] = set()
        self._undecided: list[UndecidedCall] = []
        self._steerable = True
        self._sparse_shapes: set[str] = set()
        self._weighed: set[str] = set()
        self._formats = Formats()
        self._loss_scale = 1.0
        self._scaler_updates = self._skipped_steps = 0
        self._training_thread = threading.main_thread()
        self._first_step: int | None = None
        self._backward_calls = 0
        self.workers = Workers()
        self._random_forward = self._random_backward = False
        self._gradients: dict[str, list[float]] = {}
        self._rules: list[dict[str, Any]] = []
        self._flops: Any = None
        self._number = 1
        self._schedule: dict[str, Any] = {}

    @staticmethod
    def _new_update() -> dict[str, Any]:
        lists: dict[str, Any] = {"losses": [], "clips": [], "steps": []}
        return {"batch": batches.empty(), "gradients": {}, "weights": {}, "initial": {}, "random_state": None, **lists}

    def install(self) -> None:
        if self._config["lifted"]:
            lifting.install(self._config["lifted_casts"])
        self._calls.install()
        self.workers.install()
        _wrap(torch.autograd, "backward", self._backward)
        _wrap(torch.autocast, "__enter__", self._enter_autocast)
        _wrap(torch.amp.GradScaler, "scale", self._scale)
        _wrap(torch.amp.GradScaler, "update", self._update_scale)
        _wrap(torch.utils.data.dataloader._BaseDataLoaderIter, "__next__", self._next_batch)
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            wrapper = _wrap(torch.nn.utils, name, functools.partial(self._clip, name))
            setattr(torch.nn.utils.clip_grad, name, wrapper)
        if hasattr(torch.nn.utils, "clip_grads_with_norm_"):  # from torch 2.6
            _wrap(torch.nn.utils, "clip_grads_with_norm_", self._clip_with_norm)
        if torch.distributed.is_available():
            for name in (*_COLLECTIVES, "barrier"):
                _wrap(torch.distributed, name, self._timed("communication"))
        pipelines.install(self._see_loss)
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
        self.workers.see(iterator)
        if threading.current_thread() is not self._training_thread:  # it prefetches, while the model goes on
            return original(iterator)
        return self._timed("data")(original, iterator)

    def _enter_module(self, module: Any, args: Any, kwargs: Any) -> Any:
        first = next(module.parameters(), None)
        if first is None or first.is_meta:
            return None
        if first.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("Outpace cannot watch a model in a CUDA graph that the job captures itself")
        stage = pipelines.running[-1] if pipelines.running else None
        training = torch.is_grad_enabled() and (stage is None or stage.has_backward)
        self._watch.device = place = device.computing(first)
        with self._unobserved():
            self.prepare(module, training)
            self._formats.see_flags(place.type if training else "")
            inputs = batches.find_input(args, kwargs)
            # Outside its stages a pipeline only tries out shapes.
            if pipelines.stages and not (stage and (stage.is_first if training else stage.is_last)):
                inputs = None
            undecided = None
            if training and inputs is not None and not module.training and _has_trainable(module):
                undecided = UndecidedCall(len(self._undecided))
                self._undecided.append(undecided)
            if training and inputs is not None and (self._entry is None or self._entry is module):
                self._entry = module
                batches.add(undecided.as_training if undecided else self._update["batch"], inputs, args, kwargs)
            state = device.random_state(place) if training else None
            self._update["random_state"] = self._update["random_state"] or state
        evaluated = None if (training and not undecided) or inputs is None else (inputs, module.training)
        phase = undecided.phase if undecided else "forward" if training else "evaluation"
        return self._watch.switch(phase), state, evaluated, undecided

    def _leave_module(self, token: Any, output: Any) -> None:
        if token is None:
            return
        before, state, evaluated, undecided = token
        # Until the backward pass the job is computing its loss, unless the model already has.
        after = "between" if any(t.requires_grad and not t.dim() for t in batches.outputs(output)) else "forward"
        self._watch.switch(after if self._watch.current == "forward" else before)
        with self._unobserved():
            if undecided:
                undecided.watch(output)
            if evaluated is not None:
                batch = undecided.as_evaluation if undecided else self._update["batch"]
                batches.add_evaluation(batch, output, *evaluated)
            if state and not self._random_forward:
                self._random_forward = state != device.random_state(self._watch.device)

    def prepare(self, module: Any, training: bool = True) -> None:
        if self._config["lifted"] and id(module) not in self._lifted:
            self._lifted.add(id(module))
            lifting.lift(module)
        if training and id(module) not in self._prepared:
            self._prepared.add(id(module))
            self._formats.see_model(module)
            if self._config["fixed_random"]:
                randomness.silence(module)
            self._perturb(list(module.parameters()))

    def _perturb(self, parameters: list[Any]) -> None:
        for parameter in parameters:
            if self._config["perturbation"] and id(parameter) not in self._perturbed:
                self._perturbed.add(id(parameter))
                if not quantised.is_packed(parameter):
                    values = getattr(parameter, "ds_tensor", parameter)
                    sketch.perturb(values, self._config["perturbation"], seed=len(self._perturbed))

    def _backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._watch.current == "backward":  # reentrant recomputation
            return original(tensors, *args, **kwargs)
        self._backward_calls += 1
        self._training_thread = threading.current_thread()
        if self._backward_calls == 1:
            channel.note(self._config, "backward")
        roots = [tensors] if torch.is_tensor(tensors) else list(tensors)
        losses = [root for root in roots if torch.is_tensor(root) and root.numel() == 1 and root.requires_grad]
        with self._unobserved():
            state = device.random_state(self._watch.device)
        for loss in losses if not pipelines.stages else ():
            self._see_loss(loss, 1.0)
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

    def _see_loss(self, loss: Any, weight: float) -> None:
        scale = engines.running[-1].loss_scale if engines.running else self._loss_scale
        with self._unobserved():
            self._update["losses"].append(weight * float(device.local(loss)) / scale)

    def _await_last_gradient(self, gradient: Any) -> None:
        """Queued first, this runs before DDP waits for its buckets: what follows is exposed communication."""

        def computed() -> None:
            device.wait_for_stream(self._watch.device)
            self._watch.switch("communication", wait=False)

        torch.autograd.Variable._execution_engine.queue_callback(computed)

    def _enter_autocast(self, original: Callable[..., Any], context: Any) -> Any:
        self._formats.see_autocast(context)
        return original(context)

    def _scale(self, original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        self._loss_scale = scaler.get_scale()
        return original(scaler, *args, **kwargs)

    def _update_scale(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._scaler_updates += 1
        return original(*args, **kwargs)

    @property
    def overflows(self) -> int:
        """At the first update: the batches before it, whose steps a loss scale has skipped."""
        return self._scaler_updates or self._skipped_steps

    def _clip(self, name: str, original: Callable[..., Any], parameters: Any, *args: Any, **kw: Any) -> Any:
        with self._watch.during("optimizer"):
            norm = original(parameters, *args, **kw)
        limit = args[0] if args else kw.get("max_norm", kw.get("clip_value", 0))
        seen = None if norm is None else float(device.whole(norm))
        self._update["clips"].append({"kind": name, "limit": float(limit), "norm": seen})
        return norm

    def _clip_with_norm(
        self, original: Callable[..., Any], parameters: Any, max_norm: float, total_norm: Any, *args: Any, **kw: Any
    ) -> None:
        """The second half of `clip_grad_norm_`. accelerate calls it for each device mesh, with one norm for all."""
        with self._watch.during("optimizer"):
            original(parameters, max_norm, total_norm, *args, **kw)
        clip = {"kind": "clip_grad_norm_", "limit": float(max_norm), "norm": float(device.whole(total_norm))}
        if repr(clip) not in map(repr, self._update["clips"]):  # after an overflow the norm is NaN
            self._update["clips"].append(clip)

    def before_step(self, optimizer: Any, scale: Any) -> None:
        with self._unobserved():
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            self._watch.device = device.computing(parameters[0])
            self._model.learn(parameters)
            self._perturb(parameters)
            if self._first_step is None:
                self._first_step = model.steps_taken(optimizer)
            for name, parameter in self._trainable(optimizer):
                if name not in self._weighed:
                    self._weighed.add(name)
                    self._update["initial"][name] = channel.pack(_weights(optimizer, parameter))
            self._gradients = self._scaled_gradients(optimizer, scale) if _is_fingerprinted(self._number) else {}
            self._rules = self._model.rules(optimizer)
            self._steer(optimizer, parameters, scale)
        self._watch.switch("optimizer")

    def _steer(self, optimizer: Any, parameters: list[Any], scale: Any) -> None:
        """Steer the step if this audit is to, and note for later audits what cannot be steered."""
        self._steerable &= steering.is_possible(optimizer)
        self._sparse_shapes |= {str(list(p.shape)) for p in parameters if p.grad is not None and p.grad.is_sparse}
        # An optimizer that skips a step after an overflow has to see it.
        finite = all(math.isfinite(values[0]) for values in self._gradients.values())
        if (sizes := self._config["steering"]) and self._steerable and finite:
            steering.steer(optimizer, sizes, self._number, _loss_scale(optimizer, scale), self._config["perturbation"])

    def _scaled_gradients(self, optimizer: Any, scale: Any) -> dict[str, list[float]]:
        """As the rule gets them: without the loss scale, and clipped."""
        engine = optimizer if isinstance(optimizer, Engine) else None
        gradients = ((name, engine.gradient(p) if engine else p.grad) for name, p in self._trainable(optimizer))
        found = {name: sketch.fingerprint(device.whole(values)) for name, values in gradients if values is not None}
        divisor = _loss_scale(optimizer, scale)
        if engine and (limit := engine.engine.gradient_clipping()) > 0:
            norm = math.hypot(*(values[0] for values in found.values())) / divisor
            self._update["clips"] = [{"kind": "clip_grad_norm_", "limit": float(limit), "norm": norm}]
            divisor *= max(1.0, (norm + 1e-6) / limit)
        return {name: [value / divisor for value in values] for name, values in found.items()}

    def after_step(self, optimizer: Any) -> None:
        self._watch.switch("between")
        with self._unobserved():
            self._update["gradients"].update({name: channel.pack(values) for name, values in self._gradients.items()})
            self._update["steps"] += self._rules
            for name, parameter in self._trainable(optimizer) if _is_fingerprinted(self._number) else ():
                self._update["weights"][name] = channel.pack(_weights(optimizer, parameter))

    def skip_step(self) -> None:
        self._skipped_steps += 1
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
        phases = self._watch.take()
        while self._undecided:
            self._undecided.pop(0).settle(update["batch"], phases)
        return {**update, "phases": phases}

    def start_update(self) -> None:
        self._watch.switch("between")

    def obey(self, order: dict[str, Any]) -> dict[str, Any]:
        """The one further order: measure the device's peak, and count the next update's operations."""
        from . import flops

        peak = flops.matmul_peak(self._watch.device, getattr(torch, order["dtype"]))
        self._flops = flops.Counter().__enter__()
        return {"peak_flops": peak}

    def summary(self) -> dict[str, Any]:
        return {
            **self._model.describe(),
            "first_step": self._first_step or 0,
            "random_forward": self._random_forward,
            "random_backward": self._random_backward,
            "steerable": self._steerable,
            "sparse_shapes": sorted(self._sparse_shapes),
            **self.workers.summary(),
            "state": {name: channel.pack(sketch.fingerprint(tensor)) for name, tensor in self._model.other_state()},
            "schedule": self._schedule,
            **self._formats.summary(self._watch.device.type, self._model.describe()["parameters"]),
        }


def _loss_scale(optimizer: Any, scale: Any) -> float:
    """Return the factor that the gradients still carry when the optimizer gets them."""
    return optimizer.loss_scale if isinstance(optimizer, Engine) else 1.0 if scale is None else float(scale)


def _has_trainable(module: Any) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _weights(optimizer: Any, parameter: Any) -> list[float]:
    return sketch.fingerprint(
        device.whole(optimizer.weights(parameter) if isinstance(optimizer, Engine) else parameter)
    )


def _is_fingerprinted(number: int) -> bool:
    """Each of the first 255 updates, then 32 in every doubling. A weight update spans the gap before it."""
    return number < 256 or number % (1 << (number.bit_length() - 6)) == 0
