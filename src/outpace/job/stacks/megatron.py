"""Megatron-LM. Its switches take no value, and several hold only beside others."""

import math
from collections.abc import Iterator
from typing import Any

from outpace.experience.catalogue import plain_name
from outpace.job import flags
from outpace.job.facts import Facts, Option
from outpace.job.stacks import parsers, written

_SPLITS = ("--tensor-model-parallel-size", "--pipeline-model-parallel-size", "--context-parallel-size")
# Each switch, with the count that must be above 1 for it to mean anything.
_SWITCHES = {
    **dict.fromkeys(("--use-distributed-optimizer", "--overlap-grad-reduce", "--cross-entropy-loss-fusion"), ""),
    **dict.fromkeys(("--no-rope-fusion", "--no-masked-softmax-fusion", "--no-bias-dropout-fusion"), ""),
    **dict.fromkeys(("--no-gradient-accumulation-fusion", "--recompute-activations", "--overlap-param-gather"), ""),
    **dict.fromkeys(("--moe-grouped-gemm", "--moe-permute-fusion", "--moe-router-fusion"), "--num-experts"),
    **dict.fromkeys(("--sequence-parallel", "--tp-comm-overlap"), _SPLITS[0]),
}
_NOT_WITH_FSDP2 = ("--use-distributed-optimizer", "--overlap-param-gather", "--no-gradient-accumulation-fusion")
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

    if not (number("--micro-batch-size") and any(flag in words for flag in ("--global-batch-size", "--train-iters"))):
        return
    splits = [number(flag) for flag in _SPLITS]
    if "megatron" in facts.description.frameworks or not facts.description.samples:
        size = number("--micro-batch-size")
        tries = [size * n for n in larger_by(size, number("--global-batch-size"), facts.description.ranks, splits)]
        yield Option(
            "micro_batch_size", size, facts.flag("--micro-batch-size"), tries=[*tries], mechanism="micro_batch"
        )
    for flag, count in _SWITCHES.items():
        passed = facts.flag(flag, style="switch", when=_ONLY_WITH.get(flag, {}))
        applies = (not accepted or flag in accepted) and (not count or number(count) > 1)
        applies &= not (flag in _NOT_WITH_FSDP2 and "--use-torch-fsdp2" in words)
        yield Option(plain_name(flag), flag in words, passed if applies else {})
    if granularity := flags.value_of(words, "--recompute-granularity"):
        drops = ["--recompute-method", "--recompute-num-layers", "--distribute-saved-activations"]
        passed = facts.flag("--recompute-granularity", absent="none", drops=[flag for flag in drops if flag in words])
        yield Option("recompute_granularity", granularity, passed)
    if "megatron" in facts.description.frameworks:  # of its hundreds of options, only those that the user gives
        yield from (Option(o.name, None, {}) for o in parsers.options(facts) if not facts.gives(o.passed["flag"]))


def larger_by(micro_batch: int, global_batch: int, ranks: int, splits: list[Any]) -> list[int]:
    """The factors by which a micro-batch can grow inside a fixed global batch."""
    copies = max(1, ranks // math.prod(split or 1 for split in splits))
    return [factor for factor in (2, 4) if global_batch > 0 and global_batch % (micro_batch * factor * copies) == 0]
