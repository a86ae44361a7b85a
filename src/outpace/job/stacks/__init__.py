"""Private. Each stack finds the options that a job has.

Where two stacks find the same name, the earlier one wins.
"""

from collections.abc import Callable, Iterable

from outpace.job.facts import Facts, Option
from outpace.job.stacks import (
    accelerate,
    axolotl,
    configs,
    constants,
    deepspeed,
    environment,
    hydra,
    lightning,
    llamafactory,
    megatron,
    parsers,
    trainer,
    tyro,
    written,
)

STACKS: tuple[Callable[[Facts], Iterable[Option]], ...] = (
    deepspeed.without_bf16,
    megatron.options,
    tyro.options,
    axolotl.options,
    llamafactory.options,
    trainer.options,
    deepspeed.options,
    hydra.options,
    lightning.options,
    accelerate.options,
    parsers.given_options,
    constants.options,
    written.options,
    configs.options,
    parsers.options,
    environment.options,
)
