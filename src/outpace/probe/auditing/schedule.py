"""Reads the job's schedule: how long it trains, and when it evaluates and saves.

A rehearsal brings the evaluation and the saving forward.
"""

from __future__ import annotations

import linecache
import re
import sys
from typing import Any

from .. import imports, patching
from ..settings import frameworks, options
from ..settings.scalars import scalar
from . import lightning_schedule

_EVERY = r"_?(every|interval|steps|freq|frequency|period)\w*"
_KINDS = {
    "length": r"((max|num|n|total)_)?(train(ing)?_)?(steps|iters|iterations|epochs|updates)",
    "evaluation": (
        r"(eval|evaluate|val|valid|validate|validation|test)"
        rf"(_loss|_check)?{_EVERY}|eval_strategy"
    ),
    "learning rate": r"(lr_)?(warmup|decay|warmdown|cooldown)_(steps|iters|epochs|ratio)|min_lr",
    "saving": rf"(save|ckpt|checkpoint|checkpointing){_EVERY}|save_strategy",
}
_RESUME = re.compile(r"resume(_from)?(_checkpoint|_ckpt|_path)?|load_(checkpoint|ckpt)")


def read() -> dict[str, dict[str, Any]]:
    """Return the job's settings for its length, learning rate, evaluation and saving."""
    found: dict[str, dict[str, Any]] = {kind: {} for kind in _KINDS}
    for holder, name, kind in _entries():
        # A computed global such as `total_steps = epochs * len(loader)` is left out, since a
        # correct change of batching changes it too.
        if holder is not vars(sys.modules["__main__"]) or _is_written_out(name):
            found[kind][name.lower()] = scalar(holder[name])
    for key, value in frameworks.composed().items():
        for kind, pattern in _KINDS.items():
            # Match the key's last part, as in `max_steps`, or two, as in `checkpoint.interval`.
            if value is not None and any(
                re.fullmatch(pattern, "_".join(key.split(".")[-n:])) for n in (1, 2)
            ):
                found[kind][key] = value
    lightnings = lightning_schedule.read()
    return {kind: {**found[kind], **lightnings.get(kind, {})} for kind in found}


def _is_written_out(name: str) -> bool:
    """Return whether the main script assigns a literal integer to this global."""
    source = "".join(linecache.getlines(getattr(sys.modules["__main__"], "__file__", "")))
    return bool(re.search(rf"^[\w, ]*\b{name}\b[\w, :]*=[\d_, ]+(#|$)", source, re.MULTILINE))


def bring_forward(span: int) -> None:
    """Shorten the intervals of evaluation and saving to `span` updates.

    It is called in the step of update `span` - 1.
    """
    for holder, name, kind in _entries():
        if kind in ("evaluation", "saving") and type(holder[name]) is int and holder[name] > span:
            holder[name] = span
    lightning_schedule.bring_forward(span)
    # A Trainer keeps its own copy of the intervals, and may count them in epochs.
    for trainer in options.trainers():
        trainer.control.should_evaluate = (
            scalar(getattr(trainer.args, "eval_strategy", "no")) != "no"
        )
        trainer.control.should_save = scalar(trainer.args.save_strategy) != "no"


def end_training() -> bool:
    """Tell each Trainer to finish after this update. Return whether there is one."""
    trainers = options.trainers()
    for trainer in trainers:
        trainer.control.should_training_stop = True
    return lightning_schedule.end_training() or bool(trainers)


def _entries() -> list[tuple[dict[str, Any], str, str]]:
    trainers = options.trainers()
    holders = [vars(trainer.args) for trainer in trainers]
    if not trainers:
        holders = [vars(sys.modules["__main__"]), *map(vars, options.namespaces)]
    return [
        (holder, name, kind)
        for holder in holders
        for name, value in holder.items()
        for kind, pattern in _KINDS.items()
        if re.fullmatch(pattern, name.lower()) and scalar(value) is not None
    ]


def ask_to_resume(checkpoint: str) -> None:
    """Ask the job to resume from a checkpoint, in the ways that most jobs support.

    The first update shows whether one of them worked.
    """

    def set_option(namespace: Any) -> None:
        for name, value in vars(namespace).items():
            if _RESUME.fullmatch(name) and not value and name != "resume_from_checkpoint":
                setattr(namespace, name, True if value is False else checkpoint)

    options.after_parsing.append(set_option)
    imports.after("transformers.trainer", _resume_trainer)
    lightning_schedule.ask_to_resume(checkpoint)


def _resume_trainer(module: Any) -> None:

    @patching.wrap(module.Trainer, "train")
    def resuming(
        train: patching.Original,
        /,
        trainer: Any,
        resume_from_checkpoint: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        return train(trainer, True, *args, **kwargs)
