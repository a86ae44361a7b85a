"""Where the work that a job does need could be done more cheaply."""

import re
from collections import defaultdict

from outpace.diagnose.finding import Finding
from outpace.diagnose.recording import Operator, Recording, split

_PRODUCT = re.compile(r"(^|_)(mm|addmm|bmm|baddbmm|mv|matmul)_?$|conv|flash|efficient_att|cudnn|mkldnn|rnn|Compiled")
_LEAST_SHARE = 0.03


def is_product(operator: Operator) -> bool:
    """A kernel that fusion cannot speed up."""
    return bool(_PRODUCT.search(operator.name))


def product_share(seen: Recording) -> float:
    return sum(op.seconds for op in seen.operators if is_product(op)) / seen.whole_seconds


def unfused_share(seen: Recording) -> float:
    rest = sum(op.seconds for op in seen.operators if not is_product(op)) / seen.whole_seconds
    return max(0.0, rest - seen.phase_shares.get("optimizer", 0.0))


def find(seen: Recording) -> list[Finding]:
    found = [*_attention(seen), *_whole(seen)]
    return [finding for finding in found if finding.share >= _LEAST_SHARE]


def _attention(seen: Recording) -> list[Finding]:
    """A softmax between two batched products, in one module."""
    by_module: dict[tuple[str, str, str], list[Operator]] = defaultdict(list)
    for operator in seen.operators:
        file, _, function = split(operator.place)
        by_module[file, function, operator.layer].append(operator)
    found = []
    for operators in by_module.values():
        products = [split(op.place)[1] for op in operators if op.name == "bmm"]
        softmax = next((op for op in operators if op.name == "_softmax"), None)
        if products and softmax and not any("scaled_dot_product" in op.name for op in operators):
            seconds = sum(op.seconds for op in operators if min(products) <= split(op.place)[1] <= max(products))
            found.append(
                Finding(
                    kind="attention",
                    title="Attention is written out, and stores every score",
                    place=softmax.place,
                    share=seconds / seen.whole_seconds,
                    advice="Use `F.scaled_dot_product_attention`.",
                )
            )
    return found


def _whole(seen: Recording) -> list[Finding]:
    found = []
    if not seen.sites.graphs:
        shares: dict[str, float] = defaultdict(float)
        for operator in seen.operators:
            shares[operator.place] += operator.seconds * bool(operator.module and not is_product(operator))
        found.append(
            Finding(
                kind="fusion",
                title="Small operators run one by one, most of all here",
                place=max(shares, key=lambda place: shares[place], default=""),
                share=unfused_share(seen),
                advice="Use native norms and activations, and `torch.compile`.",
            )
        )
    found += [
        Finding(
            kind="optimizer",
            title=f"{site.rule} is not fused",
            place=site.place,
            share=seen.phase_shares.get("optimizer", 0.0),
            advice="Pass `fused=True`.",
        )
        for site in seen.sites.optimizers[:1]
        if not site.fused and site.rule in ("Adam", "AdamW", "SGD")
    ]
    if not seen.on_cpu:
        found.append(
            Finding(
                kind="idle_device",
                title="The device waits for the host",
                share=seen.on_the_host(1.0),
                advice="Use larger micro-batches, `torch.compile` or CUDA graphs, so that fewer kernels are launched.",
            )
        )
    return found
