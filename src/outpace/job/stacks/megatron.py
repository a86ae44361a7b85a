"""Options of Megatron-LM. Its switches take no value, and several work only beside others."""

import math
from collections.abc import Iterator
from typing import Any

from outpace.experience.catalogue import plain_name
from outpace.job import flags
from outpace.job.facts import Facts, Option
from outpace.job.stacks import parsers, written

_SPLITS = (
    "--tensor-model-parallel-size",
    "--pipeline-model-parallel-size",
    "--context-parallel-size",
)
# Each switch, with the flag (if any) whose count must be above 1 for the switch to have an effect.
_SWITCHES = {
    "--use-distributed-optimizer": "",
    "--overlap-grad-reduce": "",
    "--cross-entropy-loss-fusion": "",
    "--no-rope-fusion": "",
    "--no-masked-softmax-fusion": "",
    "--no-bias-dropout-fusion": "",
    "--no-gradient-accumulation-fusion": "",
    "--recompute-activations": "",
    "--overlap-param-gather": "",
    "--moe-grouped-gemm": "--num-experts",
    "--moe-permute-fusion": "--num-experts",
    "--moe-router-fusion": "--num-experts",
    "--sequence-parallel": _SPLITS[0],
    "--tp-comm-overlap": _SPLITS[0],
}
_NOT_WITH_FSDP2 = (
    "--use-distributed-optimizer",
    "--overlap-param-gather",
    "--no-gradient-accumulation-fusion",
)
_ONLY_WITH = {
    "--overlap-param-gather": {"overlap_grad_reduce": True, "use_distributed_optimizer": True},
    "--tp-comm-overlap": {"sequence_parallel": True},
}


def options(facts: Facts) -> Iterator[Option]:
    words = facts.description.arguments[1:] or facts.layout.words
    accepted = {flag for option in facts.description.options for flag in option.flags}

    def number(flag: str) -> int:
        value = written.literal(flags.value_of(words, flag) or "")
        return value if type(value) is int else 0

    if not (
        number("--micro-batch-size")
        and any(flag in words for flag in ("--global-batch-size", "--train-iters"))
    ):
        return
    splits = [number(flag) for flag in _SPLITS]
    if "megatron" in facts.description.frameworks or not facts.description.samples:
        size = number("--micro-batch-size")
        factors = larger_by(size, number("--global-batch-size"), facts.description.ranks, splits)
        tries = [size * factor for factor in factors]
        yield Option(
            "micro_batch_size",
            size,
            facts.flag("--micro-batch-size"),
            tries=[*tries],
            mechanism="micro_batch",
        )
    for flag, count in _SWITCHES.items():
        passed = facts.flag(flag, style="switch", when=_ONLY_WITH.get(flag, {}))
        applies = (not accepted or flag in accepted) and (not count or number(count) > 1)
        applies &= not (flag in _NOT_WITH_FSDP2 and "--use-torch-fsdp2" in words)
        yield Option(plain_name(flag), flag in words, passed if applies else {})
    if granularity := flags.value_of(words, "--recompute-granularity"):
        drops = ["--recompute-method", "--recompute-num-layers", "--distribute-saved-activations"]
        passed = facts.flag(
            "--recompute-granularity",
            absent="none",
            drops=[flag for flag in drops if flag in words],
        )
        yield Option("recompute_granularity", granularity, passed)
    if "megatron" in facts.description.frameworks:
        # It has hundreds of options. Rule out those that the user does not give.
        yield from (
            Option(o.name, None, {})
            for o in parsers.options(facts)
            if not facts.gives(o.passed["flag"])
        )


def larger_by(micro_batch: int, global_batch: int, ranks: int, splits: list[Any]) -> list[int]:
    """Return the factors by which a micro-batch can grow inside a fixed global batch."""
    copies = max(1, ranks // math.prod(split or 1 for split in splits))
    return [
        factor
        for factor in (2, 4)
        if global_batch > 0 and global_batch % (micro_batch * factor * copies) == 0
    ]
