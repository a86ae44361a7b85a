"""Options of torchtitan, and of any other job that parses with tyro.

torchtitan's keys change often, so they are read from the running job.
"""

from collections.abc import Iterator
from typing import Any

from outpace.job.facts import Facts, Option
from outpace.job.stacks import configs, megatron

# Each micro-batch key, with the global batch key that holds the work fixed while it changes.
# The first pair counts samples, and the second tokens.
_BATCHES = {
    "training.local_batch_size": "training.global_batch_size",
    "training.num_tokens_per_microbatch_per_dp_rank": "training.num_tokens_per_train_step",
}
_SPLITS = ("tensor", "pipeline", "context")


def options(facts: Facts) -> Iterator[Option]:
    values = facts.description.frameworks.get("tyro", {})
    is_titan = "parallelism.tensor_parallel_degree" in values
    for key, value in values.items():
        name = (
            "recompute_granularity" if key == "activation_checkpoint.mode" else configs.name_of(key)
        )
        if (
            key.endswith("async_tensor_parallel")
            and values.get("parallelism.tensor_parallel_degree", 1) < 2
        ):
            continue
        if is_titan and key in _BATCHES:
            yield _micro_batch(facts, values, key)
        elif (
            name
            and not key.endswith("<class>")
            and not (is_titan and key.startswith(("model_spec.", "validat")))
        ):
            yield Option(name, value, _passed(facts, key, value))
    if (
        is_titan
        and (kind := values.get("activation_checkpoint.<class>"))
        and "activation_checkpoint.mode" not in values
    ):
        now = "full" if kind.startswith("Full") else "selective"
        yield Option(
            "recompute_granularity", now, facts.flag("activation-checkpoint", style="subcommand")
        )


def _passed(facts: Facts, key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, bool):
        return facts.flag(f"--{key}")
    section, dot, name = key.rpartition(".")
    return facts.flag(f"--{key}", style="switch", opposite=f"--{section}{dot}no-{name}")


def _micro_batch(facts: Facts, values: dict[str, Any], key: str) -> Option:
    splits = [values.get(f"parallelism.{kind}_parallel_degree") for kind in _SPLITS]
    size = values[key] * values.get("parallelism.num_pp_microbatches", 1)
    factors = megatron.larger_by(
        size, values.get(_BATCHES[key]) or 0, facts.description.ranks, splits
    )
    tries = [values[key] * factor for factor in factors]
    return Option(
        "micro_batch", values[key], facts.flag(f"--{key}"), tries=[*tries], mechanism="micro_batch"
    )
