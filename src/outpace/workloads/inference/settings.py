"""Finds the settings of an inference script, whose batch size is free to change."""

import re
from collections.abc import Iterator

from outpace.job import discovery
from outpace.job.facts import Facts, Option
from outpace.job.spec import Job, Setting, Value
from outpace.job.variant import Intent

_BATCH_SIZE = re.compile(r"(\w+_)?batch_?size|((eval|test|val|infer)_)?(batch|bs|bsz)")
_ONLY_FOR_TRAINING = re.compile(
    r"train|optim|gradient|checkpointing|accum|ddp|fsdp|liger|recompute"
)


def job_of(facts: Facts) -> Job:
    on_cpu = facts.description.device == "cpu"

    def batch_sizes(options: list[Option]) -> Iterator[tuple[str, Setting]]:
        for option in options:
            if (
                _BATCH_SIZE.fullmatch(option.name)
                and type(option.value) is int
                and option.value > 0
            ):
                values = _other_sizes(option.value, on_cpu)
                yield option.name, Setting(**option.passed, current=option.value, values=values)

    job = discovery.discover(facts, batch_sizes)
    unused = [name for name in job.settings if _ONLY_FOR_TRAINING.search(name)]
    job.settings = discovery.without(job.settings, unused)
    return job


def batch_sizes_of(job: Job) -> list[str]:
    return [name for name in job.settings if _BATCH_SIZE.fullmatch(name)]


def may_cut_input(intent: Intent) -> bool:
    """Return whether a candidate changes more than rewrites, variables and the batch size do."""
    changed = [name for name in intent.choice if name in intent.settings]
    return not intent.is_by_rules or any(
        not (intent.settings[name].env or _BATCH_SIZE.fullmatch(name)) for name in changed
    )


def _other_sizes(current: int, on_cpu: bool) -> list[Value]:
    """Return the batch sizes to try. A CPU is fastest on batches that stay in its caches."""
    if on_cpu:
        sizes: list[Value] = [n for n in (16, 64, 4) if not current / 2 < n < current * 2]
        return sizes[:2]
    return [max(32, 4 * current), max(128, 16 * current)]
