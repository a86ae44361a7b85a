"""Finds the lines that make the job's optimizers and loaders, and its model's names there."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .. import locations, patching
from . import whole_batches
from .compile_targets import CompileTargets


class SiteWatcher:
    def __init__(self, where: locations.Locations) -> None:
        self._where = where
        self._optimizers: list[tuple[Any, str]] = []
        self._loaders: dict[int, tuple[Any, str]] = {}
        self._iterated: set[int] = set()
        self._fusable: dict[int, bool] = {}
        """For each optimizer that has stepped, by id: whether it could use a fused kernel."""
        self._models: list[tuple[Any, str, str, Any]] = []
        """An optimizer, a line that makes it, and a name there of the model that it trains."""
        self._lines: set[str] = set()
        self._compile_calls: list[str] = []
        self._errors: dict[str, str] = {}
        self._after(torch.optim.Optimizer, "__init__", self._see_optimizer)
        self._after(torch.utils.data.DataLoader, "__init__", self._see_loader)
        self._after(torch.utils.data.DataLoader, "__iter__", self._see_iteration)
        self._after(torch, "compile", self._see_compile)
        self._after(
            torch, "set_num_threads", lambda frame, *_, **__: self._lines.update(where.of(frame))
        )
        register_optimizer_step_post_hook(
            torch._disable_dynamo(lambda optimizer, *_: self._see_step(optimizer))
        )

    def _after(self, owner: Any, name: str, see: Callable[..., None]) -> None:
        def seeing(*args: Any, **kwargs: Any) -> None:
            caller = next(
                frame
                for frame in locations.frames(sys._getframe())
                if not locations.in_probe(frame)
            )
            with self._noting_errors(f"{owner.__name__}.{name}"):
                see(caller, *args, **kwargs)

        patching.after(owner, name, seeing)

    @contextlib.contextmanager
    def _noting_errors(self, watched: str) -> Iterator[None]:
        """Record a hook's error, and keep it from reaching the job.

        These hooks run in every profiling launch, so an error would lose the whole profile.
        """
        try:
            yield
        except Exception as error:
            self._errors[watched] = f"{type(error).__name__}: {error}"

    def _see_step(self, optimizer: Any) -> None:
        if id(optimizer) not in self._fusable:
            self._fusable[id(optimizer)] = False
            with self._noting_errors("Optimizer.step"):
                self._fusable[id(optimizer)] = _can_be_fused(optimizer)

    def _see_compile(
        self, frame: FrameType, *_: Any, disable: bool = False, **options: Any
    ) -> None:
        # bitsandbytes decorates helpers that the job may never call
        if not disable and not locations.importing_a_library(frame):
            self._compile_calls.append(self._where.nearest(frame))

    def _see_loader(self, frame: FrameType, loader: Any, *_: Any, **__: Any) -> None:
        self._loaders[id(loader)] = loader, self._where.nearest(frame)

    def _see_iteration(self, frame: FrameType, loader: Any) -> None:
        if torch.is_grad_enabled():
            self._iterated.add(id(loader))

    def _see_optimizer(self, frame: FrameType, optimizer: Any, *_: Any, **__: Any) -> None:
        self._optimizers.append((optimizer, self._where.nearest(frame)))
        trained = {id(p) for group in optimizer.param_groups for p in group["params"]}
        for outer in locations.frames(frame):
            location = self._where.at(outer)
            for name, thing in _names_in(outer).items() if location else ():
                is_module = issubclass(type(thing), torch.nn.Module)
                if is_module and trained <= set(map(id, thing.parameters())):
                    self._models.append((optimizer, location or "", name, thing))

    def models(self, targets: CompileTargets) -> list[dict[str, Any]]:
        """Return each name of a trained model, with the parts of it that an update calls.

        The innermost line comes first.
        """
        return [
            {"location": location, "name": name, **targets.describe(model), **_options_of(model)}
            for optimizer, location, name, model in self._models
            if id(optimizer) in self._fusable
        ]

    def report(self) -> dict[str, Any]:
        loaders = [
            {
                "location": location,
                "workers": loader.num_workers,
                "pinned": loader.pin_memory,
                "takes_a_list": whole_batches.is_equal(loader),
                "iterable": isinstance(loader.dataset, torch.utils.data.IterableDataset),
            }
            for key, (loader, location) in self._loaders.items()
            if key in self._iterated
        ]
        optimizers = [
            {
                "location": location,
                "rule": type(optimizer).__name__,
                "fused": bool(optimizer.param_groups[0].get("fused")),
                "fusable": self._fusable[id(optimizer)],
                "foreach": bool(optimizer.defaults.get("foreach")),
            }
            for optimizer, location in self._optimizers
            if id(optimizer) in self._fusable
        ]
        return {
            "optimizers": optimizers,
            "loaders": loaders,
            "errors": self._errors,
            "lines": sorted(self._lines),
            "compile_calls": self._compile_calls,
            "compiler_disabled": os.environ.get("TORCHDYNAMO_DISABLE") == "1",
            "anomaly_detection": torch.is_anomaly_enabled(),
            "has_liger": importlib.util.find_spec("liger_kernel") is not None,
            "emulates_bf16": _emulates_bf16(),
            **_compilation(self._where),
        }

    def resident(self) -> dict[str, list[Any]]:
        """Return the weights, gradients and state of the optimizers that have stepped."""
        optimizers = [
            optimizer for optimizer, _ in self._optimizers if id(optimizer) in self._fusable
        ]
        weights = [
            p
            for optimizer in optimizers
            for group in optimizer.param_groups
            for p in group["params"]
        ]
        states = [
            state
            for optimizer in optimizers
            for state in optimizer.state.values()
            if isinstance(state, dict)
        ]
        return {
            "weights": weights,
            "gradients": [p.grad for p in weights if p.grad is not None and not p.grad.is_sparse],
            "optimizer state": [
                value for state in states for value in state.values() if torch.is_tensor(value)
            ],
        }


def _names_in(frame: FrameType) -> dict[str, Any]:
    """Return the names in a frame: the globals that it uses, its locals and `self`'s attributes."""
    code = frame.f_code
    named = {name: frame.f_globals[name] for name in code.co_names if name in frame.f_globals}
    named = {
        name: thing
        for name, thing in named.items()
        if name not in code.co_varnames + code.co_cellvars
    }
    named.update(frame.f_locals)
    owner = named.pop("self", None)
    named.update({f"self.{name}": thing for name, thing in getattr(owner, "__dict__", {}).items()})
    return named


def _options_of(model: Any) -> dict[str, Any]:
    """Return the fields of a `ModelSite` that say which library options the model could take."""
    config = getattr(model, "config", None)
    is_transformers = hasattr(model, "get_output_embeddings") and config is not None
    supported = {
        "attn": getattr(model, "_supports_sdpa", False),
        "experts": any(hasattr(module, "num_experts") for module in model.modules()),
    }
    is_causal = getattr(getattr(model, "loss_function", None), "__name__", "") == "ForCausalLMLoss"
    return {
        # An encoder's mask says nothing of the decoder's labels.
        "is_transformers": is_transformers and not getattr(config, "is_encoder_decoder", False),
        "takes_shifted_labels": is_transformers
        and is_causal
        and any(type(m).__name__.endswith(("CausalLM", "LMHeadModel")) for m in model.modules())
        and "trl" not in sys.modules,  # whose trainers read every logit, for their metrics
        "reads_packed_rows": hasattr(
            sys.modules.get("transformers.masking_utils"), "find_packed_sequence_indices"
        ),
        "eager_parts": [
            part
            for part, is_supported in supported.items()
            if is_supported
            and hasattr(model, f"set_{part}_implementation")
            and getattr(config, f"_{part}_implementation", None) == "eager"
        ],
        "has_plain_convolutions": all(p.dim() != 5 for p in model.parameters())
        and any(
            p.dim() == 4 and not p.is_contiguous(memory_format=torch.channels_last)
            for p in model.parameters()
        ),
    }


def _can_be_fused(optimizer: Any) -> bool:
    """Return whether this torch has a fused kernel for the optimizer and its tensors."""
    usual = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad)
    options = optimizer.defaults
    if type(optimizer) not in usual or "fused" not in options or options.get("differentiable"):
        return False
    devices = torch.utils._foreach_utils._get_fused_kernels_supported_devices()
    if type(optimizer) is torch.optim.Adagrad:
        devices = ["cpu"]
    return all(
        p.device.type in devices
        and p.is_floating_point()
        and (p.grad is None or p.grad.layout == torch.strided)
        for group in optimizer.param_groups
        for p in group["params"]
    )


def _emulates_bf16() -> bool:
    """Return whether this is an x86 CPU on which torch has no oneDNN kernels for bf16."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return bool(
        is_x86
        and torch.backends.mkldnn.is_available()
        and not torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def compiled_graphs() -> int:
    utilities = sys.modules.get("torch._dynamo.utils")
    return int(utilities.counters["stats"]["unique_graphs"]) if utilities else 0


def _compilation(where: locations.Locations) -> dict[str, Any]:
    utilities = sys.modules.get("torch._dynamo.utils")
    breaks = []
    recompiles = []
    for found in getattr(utilities, "graph_break_reasons", []):
        stack = [
            where.written(frame.filename, frame.lineno, frame.name)
            for frame in reversed(found.user_stack)
        ]
        breaks.append(
            {
                "location": next(filter(None, stack), ""),
                "reason": _first_line(found.reason),
                "count": 1,
            }
        )
    for code, failures in getattr(utilities, "guard_failures", {}).items():
        location = where.written(code.co_filename, code.co_firstlineno, code.co_name) or ""
        recompiles.append(
            {"location": location, "reason": _first_line(str(failures[-1])), "count": len(failures)}
        )
    return {"graphs": compiled_graphs(), "graph_breaks": breaks, "recompiles": recompiles}


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0].partition("  #")[0][:200]
