"""Private. Each stack finds the options that a job has. Where two find the same name, the earlier wins."""

from collections.abc import Callable, Iterable

from outpace.job.facts import Facts, Option
from outpace.job.stacks import configs, constants, environment, parsers, trainer, written

STACKS: tuple[Callable[[Facts], Iterable[Option]], ...] = (
    trainer.options,
    parsers.given_options,
    constants.options,
    written.options,
    configs.options,
    parsers.options,
    environment.options,
)
