"""Options of `accelerate launch`.

These are the launcher's own flags, and the FSDP and DeepSpeed sections of its config file.
"""

from collections.abc import Iterator

from outpace.job import flags
from outpace.job.facts import Facts, Option

# The flag, its key in the config file, and its value when neither gives it.
_LAUNCH_OPTIONS = (
    ("mixed_precision", "mixed_precision", "no"),
    ("dynamo_backend", "dynamo_config.dynamo_backend", "no"),
)


def options(facts: Facts) -> Iterator[Option]:
    words = facts.layout.launcher_words
    is_accelerate = any("accelerate" in word for word in words)
    if not is_accelerate or not any(word.endswith("launch") for word in words):
        return
    known = facts.description.frameworks.get("accelerate")
    file, keys = next(
        ((name, keys) for name, keys in facts.configs.items() if "distributed_type" in keys),
        ("", {}),
    )
    # A Trainer has options of its own for these, and overrides the launcher's.
    for name, key, default in () if facts.description.trainer else _LAUNCH_OPTIONS:
        given = flags.value_of(words, f"--{name}")
        value = str(given or (known or {}).get(name) or keys.get(key) or default).lower()
        if given is None and key in keys:
            yield Option(name, value, {"file": file, "key": key})
        elif known is None or name in known:
            yield Option(name, value, facts.flag(f"--{name}", launcher=True))
    if "deepspeed_config.zero_stage" in keys:
        yield Option(
            "zero_stage",
            keys["deepspeed_config.zero_stage"],
            {"file": file, "key": "deepspeed_config.zero_stage"},
        )
