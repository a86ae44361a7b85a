"""Options in a DeepSpeed JSON file. The Trainer fills in an "auto", so that is left alone."""

from collections.abc import Iterator
from typing import Any

from outpace.job.facts import Facts, Option

MICRO_BATCH = "train_micro_batch_size_per_gpu"
REPEATED = {
    "micro_batch": [MICRO_BATCH],
    "accumulation": ["gradient_accumulation_steps", "deepspeed_config.gradient_accumulation_steps"],
    "half_precision": ["bf16.enabled"],
}
"""By mechanism, the keys in DeepSpeed's or accelerate's file that repeat an option of the job."""
_ZERO = "zero_optimization."
_SIZES = {
    "reduce_bucket_size": ("bucket_size", 1),
    "stage3_prefetch_bucket_size": ("prefetch_size", 3),
    "stage3_param_persistence_threshold": ("persistent_weights", 3),
}
"""For each size, its mechanism and the lowest ZeRO stage at which it has an effect."""


def config(facts: Facts) -> tuple[str, dict[str, Any]]:
    """Return the name and the keys of the DeepSpeed config. Both are empty if there is none."""
    marks = {f"{_ZERO}stage", "train_micro_batch_size_per_gpu"}
    found = (
        (name, keys)
        for name, keys in facts.configs.items()
        if name.endswith(".json") and marks & keys.keys()
    )
    return next(found, ("", {}))


def written(facts: Facts, keys: list[str], value: object) -> list[tuple[str, str]]:
    """Return each file and key, of DeepSpeed's or accelerate's config, that has this value."""
    files = [
        name
        for name, found in facts.configs.items()
        if name == config(facts)[0] or "distributed_type" in found
    ]
    return [
        (file, key)
        for file in files
        for key in keys
        if facts.configs[file].get(key, "auto") == value
    ]


def without_bf16(facts: Facts) -> Iterator[Option]:
    """Rule out bf16 where fp16 is on: DeepSpeed and the Trainer both refuse the two together."""
    if config(facts)[1].get("fp16.enabled") is True or facts.description.trainer.get("fp16"):
        yield Option("bf16", None, {})


def options(facts: Facts) -> Iterator[Option]:
    file, keys = config(facts)
    values = facts.description.frameworks.get("deepspeed", {}) | keys
    if not file or type(stage := values.get(f"{_ZERO}stage", 0)) is not int:
        return

    def option(name: str, key: str, default: Any = None, **more: Any) -> Option:
        return Option(
            name, values.get(_ZERO + key, default), {"file": file, "key": _ZERO + key}, **more
        )

    yield option("zero_stage", "stage", 0)
    if stage:
        yield option("overlap_comm", "overlap_comm", stage == 3)
    else:
        yield Option("overlap_comm", None, {})
    for part in ("optimizer", "param"):
        yield option(f"offload_{part}_device", f"offload_{part}.device")
    for key, (mechanism, lowest) in _SIZES.items():
        size = keys.get(_ZERO + key)
        if stage >= lowest and isinstance(size, int | float) and 0 < size < 2e8:
            passed = {"file": file, "key": _ZERO + key}
            yield Option(key, int(size), passed, tries=[8 * int(size)], mechanism=mechanism)
