"""A Lightning Trainer's plan. It counts in batches, which are turned into updates so that re-batching shows."""

from __future__ import annotations

import functools
from typing import Any

from . import frameworks, imports

_MODULES = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


def _trainers() -> list[Any]:
    return [trainer for module in _MODULES for trainer in frameworks.instances(module, "Trainer")]


def read() -> dict[str, dict[str, Any]]:
    for trainer in _trainers():
        length = {"max_steps": trainer.max_steps, "max_epochs": trainer.max_epochs or -1}
        length["updates in an epoch"] = _in_updates(trainer, trainer.limit_train_batches)
        evaluation = {"updates between validations": _in_updates(trainer, trainer.val_check_interval)}
        evaluation["check_val_every_n_epoch"] = trainer.check_val_every_n_epoch or 0
        saving = {
            f"{name} of checkpoint {number}": getattr(callback, f"_{name}", 0) or 0
            for number, callback in enumerate(trainer.checkpoint_callbacks, 1)
            for name in ("every_n_train_steps", "every_n_epochs")
        }
        return {"length": length, "evaluation": evaluation if trainer.enable_validation else {}, "saving": saving}
    return {}


def _in_updates(trainer: Any, batches: Any) -> Any:
    """A float is a share of the epoch."""
    return batches / trainer.accumulate_grad_batches if type(batches) is int else str(batches)


def bring_forward(update: int) -> None:
    for trainer in _trainers():
        trainer.val_check_batch, trainer.check_val_every_n_epoch = update * trainer.accumulate_grad_batches, 1
        for callback in trainer.checkpoint_callbacks:
            callback._every_n_train_steps, callback.monitor, callback.save_top_k = update, None, -1


def ask_to_resume(checkpoint: str) -> None:
    def watch(module: Any) -> None:
        fit = module.Trainer.fit

        @functools.wraps(fit)
        def resuming(*args: Any, **kwargs: Any) -> Any:
            return fit(*args[:5], **{**kwargs, "ckpt_path": checkpoint})

        module.Trainer.fit = resuming

    for name in _MODULES:
        imports.after(name, watch)
