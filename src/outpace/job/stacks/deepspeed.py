"""A DeepSpeed JSON file. A value of "auto" is filled in by the Trainer, and stays."""

from collections.abc import Iterator
from typing import Any

from outpace.job.facts import Facts, Option

BATCH_KEYS = {"micro_batch": "train_micro_batch_size_per_gpu", "accumulation": "gradient_accumulation_steps"}
_ZERO = "zero_optimization."
_SIZES = {
    "reduce_bucket_size": ("bucket_size", 1),
    "stage3_prefetch_bucket_size": ("prefetch_size", 3),
    "stage3_param_persistence_threshold": ("persistent_weights", 3),
}
"""The mechanism of each, and the lowest stage at which it counts."""


def config(facts: Facts) -> tuple[str, dict[str, Any]]:
    marks = {f"{_ZERO}stage", "train_micro_batch_size_per_gpu"}
    found = ((name, keys) for name, keys in facts.configs.items() if name.endswith(".json") and marks & keys.keys())
    return next(found, ("", {}))


def options(facts: Facts) -> Iterator[Option]:
    file, written = config(facts)
    values = facts.description.frameworks.get("deepspeed", {}) | written
    if not file or type(stage := values.get(f"{_ZERO}stage", 0)) is not int:
        return

    def option(name: str, key: str, default: Any = None, **more: Any) -> Option:
        return Option(name, values.get(_ZERO + key, default), {"file": file, "key": _ZERO + key}, **more)

    if facts.description.trainer or "auto" in written.values():  # it follows the Trainer's
        yield Option(BATCH_KEYS["micro_batch"], None, {})
    yield option("zero_stage", "stage", 0)
    yield option("overlap_comm", "overlap_comm", stage == 3) if stage else Option("overlap_comm", None, {})
    for part in ("optimizer", "param"):
        yield option(f"offload_{part}_device", f"offload_{part}.device")
    for key, (mechanism, lowest) in _SIZES.items():
        size = written.get(_ZERO + key)
        if stage >= lowest and isinstance(size, int | float) and 0 < size < 2e8:
            passed = {"file": file, "key": _ZERO + key}
            yield Option(key, int(size), passed, tries=[8 * int(size)], mechanism=mechanism)
