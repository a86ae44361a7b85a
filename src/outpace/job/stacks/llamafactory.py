"""LLaMA-Factory: a Trainer's YAML file with keys of its own, and `key=value` overrides after it."""

from collections.abc import Iterator

from outpace.job.facts import Facts, Option
from outpace.job.stacks import written

_DEFAULTS = {
    "disable_gradient_checkpointing": False,
    "enable_liger_kernel": False,
    "flash_attn": "auto",
}
_REPLACED = (
    "gradient_checkpointing",
    "activation_checkpointing",
    "use_liger_kernel",
    "attn_implementation",
)
"""The Trainer's arguments that LLaMA-Factory sets itself, whatever they were."""


def options(facts: Facts) -> Iterator[Option]:
    known = facts.description.frameworks.get("llamafactory")
    markers = {"finetuning_type", "stage"}
    file = next((name for name, keys in facts.configs.items() if markers <= keys.keys()), None)
    if file is None and known is None:
        return
    yield from (Option(name, None, {}) for name in _REPLACED)
    if file:
        yield from written.options(facts)
    for name, default in _DEFAULTS.items():
        if file and (known is None or name in known):
            yield Option(name, facts.configs[file].get(name, default), {"file": file, "key": name})
