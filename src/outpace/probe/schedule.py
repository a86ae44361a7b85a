"""The job's own plan: how long it trains, and when it evaluates and saves. A rehearsal brings those forward."""

from __future__ import annotations

import functools
import linecache
import re
import sys
from collections.abc import Callable
from typing import Any

from . import frameworks, imports, lightning_schedule, options
from .scalars import scalar

_EVERY = r"_?(every|interval|steps|freq|frequency|period)\w*"
_KINDS = {
    "length": r"((max|num|n|total)_)?(train(ing)?_)?(steps|iters|iterations|epochs|updates)",
    "evaluation": rf"(eval|evaluate|val|valid|validate|validation|test)(_loss|_check)?{_EVERY}|eval_strategy",
    "saving": rf"(save|ckpt|checkpoint|checkpointing){_EVERY}|save_strategy",
}
_RESUME = re.compile(r"resume(_from)?(_checkpoint|_ckpt|_path)?|load_(checkpoint|ckpt)")
REHEARSED_UPDATE = 3


def read() -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {kind: {} for kind in _KINDS}
    for holder, name, kind in _entries():
        # A global such as `total_steps = epochs * len(loader)` changes with an honest re-batching.
        if holder is not vars(sys.modules["__main__"]) or _is_written_out(name):
            found[kind][name.lower()] = scalar(holder[name])
    for key, value in frameworks.composed().items():
        for kind, pattern in _KINDS.items():
            # As `max_steps`, or as `checkpoint.interval`.
            if value is not None and any(re.fullmatch(pattern, "_".join(key.split(".")[-n:])) for n in (1, 2)):
                found[kind][key] = value
    lightnings = lightning_schedule.read()
    return {kind: {**found[kind], **lightnings.get(kind, {})} for kind in found}


def _is_written_out(name: str) -> bool:
    source = "".join(linecache.getlines(getattr(sys.modules["__main__"], "__file__", "")))
    return bool(re.search(rf"^[\w, ]*\b{name}\b[\w, :]*=[\d_, ]+(#|$)", source, re.MULTILINE))


def bring_forward() -> None:
    """Called in the step of `REHEARSED_UPDATE` - 1, so that every interval ends once in the next few updates."""
    for holder, name, kind in _entries():
        if kind != "length" and type(holder[name]) is int and holder[name] > REHEARSED_UPDATE:
            holder[name] = REHEARSED_UPDATE
    lightning_schedule.bring_forward(REHEARSED_UPDATE)
    for trainer in options.trainers():  # it keeps its own copy of the intervals, and may go by epochs
        trainer.control.should_evaluate = scalar(getattr(trainer.args, "eval_strategy", "no")) != "no"
        trainer.control.should_save = scalar(trainer.args.save_strategy) != "no"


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
    """Use the ways of resuming that most jobs have. Whether one worked shows in the first update."""

    def set_option(namespace: Any) -> None:
        for name, value in vars(namespace).items():
            if _RESUME.fullmatch(name) and not value and name != "resume_from_checkpoint":
                setattr(namespace, name, True if value is False else checkpoint)

    options.after_parsing.append(set_option)
    imports.after("transformers.trainer", _resume_trainer)
    lightning_schedule.ask_to_resume(checkpoint)


def _resume_trainer(module: Any) -> None:
    train: Callable[..., Any] = module.Trainer.train

    @functools.wraps(train)
    def resuming(trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        return train(trainer, True, *args, **kwargs)

    module.Trainer.train = resuming
