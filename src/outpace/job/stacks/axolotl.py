"""Options of axolotl, which builds a Trainer from one YAML file with key names of its own."""

from collections.abc import Iterator

from outpace.job.facts import Facts, Option
from outpace.job.stacks import configs, written

_DEFAULTS = {"torch_compile": False, "tf32": False, "dataloader_pin_memory": True}


def options(facts: Facts) -> Iterator[Option]:
    known = facts.description.frameworks.get("axolotl")
    markers = {"base_model", "sequence_len"}
    file = next((name for name, keys in facts.configs.items() if markers <= keys.keys()), None)
    if file is None:
        return
    keys = facts.configs[file]
    yield from written.options(facts)
    if keys.get("activation_offloading"):
        passed = {
            "file": file,
            "key": "gradient_checkpointing",
            "when": {"activation_offloading": False},
        }
        yield Option("gradient_checkpointing", keys.get("gradient_checkpointing"), passed)
    if keys.get("optimizer") == "adamw_torch":
        yield Option("optim", "adamw_torch", {"file": file, "key": "optimizer"})
    yield from (
        option
        for option in configs.options(facts)
        if option.passed["file"] == file and option.value is not None
    )
    for name, default in _DEFAULTS.items():
        if known is None or name in known:
            yield Option(name, default, {"file": file, "key": name})
    yield from (Option(name, None, {}) for name in facts.description.trainer)
