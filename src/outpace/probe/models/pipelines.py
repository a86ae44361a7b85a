"""The stages of torch's pipelines: which ones this rank holds, and which is running."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .. import imports, patching

stages: list[Any] = []
running: list[Any] = []
_ranks: list[int] = []


def install(see_loss: Callable[[Any, float], None]) -> None:
    """Watch the stages and the losses of torch's pipelines, once they are imported.

    `see_loss` gets each micro-batch's loss, and the weight that the schedule gives its gradients.
    """
    imports.after(
        "torch.distributed.pipelining.stage",
        lambda module: _watch_stages(module._PipelineStageBase),
    )
    imports.after(
        "torch.distributed.pipelining.schedules",
        lambda m: _watch_losses(m._PipelineSchedule, see_loss),
    )


def ranks() -> list[int]:
    """Return the ranks that hold the stages of one copy of the model."""
    return _ranks


def _watch_stages(kind: Any) -> None:

    @patching.wrap(kind, "__init__")
    def creating(create: patching.Original, /, stage: Any, *args: Any, **kwargs: Any) -> None:
        create(stage, *args, **kwargs)
        dist = sys.modules["torch"].distributed
        stages.append(stage)
        # Read now, since the group may be destroyed later.
        _ranks[:] = sorted(dist.get_process_group_ranks(stage.group or dist.group.WORLD))

    @patching.wrap(kind, "forward_one_chunk")
    def forwarding(forward: patching.Original, /, stage: Any, *args: Any, **kwargs: Any) -> Any:
        running.append(stage)
        try:
            return forward(stage, *args, **kwargs)
        finally:
            running.pop()


def _watch_losses(kind: Any, see_loss: Callable[[Any, float], None]) -> None:

    @patching.wrap(kind, "_compute_loss")
    def computing(compute: patching.Original, /, schedule: Any, *args: Any, **kwargs: Any) -> Any:
        loss = compute(schedule, *args, **kwargs)
        if schedule._has_backward and loss.requires_grad and loss.numel() == 1:
            scales = getattr(schedule, "scale_grads", False)
            see_loss(loss, 1 / schedule._n_microbatches if scales else 1.0)
        return loss
