"""Options of the Hugging Face Trainer and TRL.

Their names change between versions, so they are read from the running Trainer.
"""

from collections.abc import Iterator
from dataclasses import replace

from outpace.job.facts import Facts, Option
from outpace.job.stacks import parsers

_ALWAYS_PRESENT = {"per_device_train_batch_size", "learning_rate", "output_dir"}


def options(facts: Facts) -> Iterator[Option]:
    arguments = dict(facts.description.trainer)
    parsed = {option.name: option for option in parsers.options(facts)}
    config = next(
        (name for name, keys in facts.configs.items() if _ALWAYS_PRESENT & set(keys)), None
    )
    written = facts.configs[config] if config else {}
    if "activation_checkpointing" in arguments:
        # Newer versions keep the old name as an alias. Only the one that the user wrote may change.
        old = "gradient_checkpointing" in written or facts.gives("--gradient_checkpointing")
        current = arguments.pop("activation_checkpointing") or arguments.pop(
            "gradient_checkpointing", None
        )
        arguments["gradient_checkpointing" if old else "activation_checkpointing"] = bool(current)
        yield Option("activation_checkpointing" if old else "gradient_checkpointing", None, {})
    for name, value in arguments.items():
        flag = parsed.get(name)
        if flag and (facts.gives(flag.passed["flag"]) or not config):
            yield replace(flag, value=value)
        elif config and (flag or name in written or (not parsed and name != "attn_implementation")):
            yield Option(name, value, {"file": config, "key": name}, flag.choices if flag else [])
