"""The stages of torch's pipelines: which ones this rank holds, and which is running."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from . import imports

stages: list[Any] = []
running: list[Any] = []
_ranks: list[int] = []


def install(see_loss: Callable[[Any, float], None]) -> None:
    """`see_loss` gets each micro-batch's loss, and the weight that the schedule gives its gradients."""
    imports.after("torch.distributed.pipelining.stage", lambda module: _watch_stages(module._PipelineStageBase))
    imports.after("torch.distributed.pipelining.schedules", lambda m: _watch_losses(m._PipelineSchedule, see_loss))


def ranks() -> list[int]:
    """Those that hold the stages of one copy of the model."""
    return _ranks


def _watch_stages(kind: Any) -> None:
    create, forward = kind.__init__, kind.forward_one_chunk

    @functools.wraps(create)
    def creating(stage: Any, *args: Any, **kwargs: Any) -> None:
        create(stage, *args, **kwargs)
        dist = sys.modules["torch"].distributed
        stages.append(stage)
        _ranks[:] = sorted(dist.get_process_group_ranks(stage.group or dist.group.WORLD))  # the group may not last

    @functools.wraps(forward)
    def forwarding(stage: Any, *args: Any, **kwargs: Any) -> Any:
        running.append(stage)
        try:
            return forward(stage, *args, **kwargs)
        finally:
            running.pop()

    kind.__init__, kind.forward_one_chunk = creating, forwarding


def _watch_losses(kind: Any, see_loss: Callable[[Any, float], None]) -> None:
    compute = kind._compute_loss

    @functools.wraps(compute)
    def computing(schedule: Any, *args: Any, **kwargs: Any) -> Any:
        loss = compute(schedule, *args, **kwargs)
        if schedule._has_backward and loss.requires_grad and loss.numel() == 1:
            see_loss(loss, 1 / schedule._n_microbatches if getattr(schedule, "scale_grads", False) else 1.0)
        return loss

    kind._compute_loss = computing
