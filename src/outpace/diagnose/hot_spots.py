"""Where the work that a job does need could be done more cheaply."""

import re
from collections import defaultdict
from collections.abc import Callable

from outpace.diagnose.finding import Finding
from outpace.diagnose.recording import Operator, Recording, split
from outpace.diagnose.waste import Found

_PRODUCT = re.compile(
    r"(^|_)(mm|addmm|bmm|baddbmm|mv|matmul)_?$|conv(?!ert)|flash|efficient_att|cudnn|mkldnn|rnn|Compiled"
)
_OWN_KERNEL = re.compile(r"embedding|sparse|coalesce|sort|topk|unique|nonzero|fft|linalg|cdist|grid_sampler|ctc")
"""Operators that a compiler calls as they are, or that have nothing to be fused with."""


def is_product(operator: Operator) -> bool:
    """A kernel that fusion cannot speed up."""
    return bool(_PRODUCT.search(operator.name))


def product_share(seen: Recording) -> float:
    return sum(op.seconds for op in seen.operators if is_product(op)) / seen.whole_seconds


def _unfused(seen: Recording) -> list[Operator]:
    """Return the operators that fusion could speed up. Where they have lines, only those of the model and its loss."""
    learning = {op.place for op in seen.operators if op.backward and op.module == ""}
    return [
        op
        for op in seen.operators
        if not is_product(op)
        and not _OWN_KERNEL.search(op.name)
        and (not seen.is_labelled or op.module or (op.place and op.place in learning))
    ]


def unfused_share(seen: Recording) -> float:
    share = sum(op.seconds for op in _unfused(seen)) / seen.whole_seconds
    return share if seen.is_labelled else max(0.0, share - seen.phase_shares.get("optimizer", 0.0))


def attention(seen: Recording) -> Found:
    """Find a softmax between two batched products, in one module."""
    by_module: dict[tuple[str, str, str], list[Operator]] = defaultdict(list)
    for operator in seen.operators:
        if operator.place:
            file, _, function = split(operator.place)
            by_module[file, function, operator.layer].append(operator)
    for operators in by_module.values():
        products = [split(op.place)[1] for op in operators if op.name in ("bmm", "baddbmm")]
        lines = range(min(products), max(products) + 1) if products else range(0)
        between = [op for op in operators if split(op.place)[1] in lines]
        softmax = next((op for op in between if op.name == "_softmax"), None)
        if softmax is None or any("scaled_dot_product" in op.name for op in operators):
            continue
        if softmax.module_class == "MultiheadAttention":
            title = "`nn.MultiheadAttention` returns its weights, and so stores every score"
            advice = "If nothing reads the weights, pass `need_weights=False`."
        else:
            title = "A softmax stands between two matrix products, and every score is stored"
            advice = (
                "If it is dot-product attention and nothing reads the weights, use `F.scaled_dot_product_attention`."
            )
        if seen.on_cpu and any(op.name.startswith("bernoulli") for op in between):
            advice += " On CPU it has no fused kernel with dropout, so expect a gain only on an accelerator."
        share = sum(op.seconds for op in between) / seen.whole_seconds
        yield Finding(kind="attention", title=title, place=softmax.place, share=share, advice=advice)


def fusion(seen: Recording) -> Found:
    seconds: dict[str, float] = defaultdict(float)
    for operator in _unfused(seen):
        seconds[operator.place] += operator.seconds
    if seen.is_labelled and seconds:
        yield Finding(
            kind="fusion",
            title="Operators other than matrix products run one by one, most of all here",
            place=max(seconds, key=lambda place: seconds[place]),
            share=unfused_share(seen),
            advice="`torch.compile` may fuse them. It can gain more than this, by also saving the Python between them.",
        )


def optimizers(seen: Recording) -> Found:
    for site in [site for site in seen.sites.optimizers if site.fusable and not site.fused][:1]:
        yield Finding(
            kind="optimizer",
            title=f"{site.rule} is not fused",
            place=site.place,
            share=seen.phase_shares.get("optimizer", 0.0),
            advice="Pass `fused=True` in place of `foreach=True`." if site.foreach else "Pass `fused=True`.",
        )


def idle_device(seen: Recording) -> Found:
    if not seen.on_cpu:
        remedies = "CUDA graphs" if seen.sites.graphs else "`torch.compile` or CUDA graphs"
        yield Finding(
            kind="idle_device",
            title="The device waits for the host",
            share=seen.idle_share,
            advice=f"If no finding explains it, launch fewer kernels: larger micro-batches, {remedies}.",
        )


DETECTORS: list[Callable[[Recording], Found]] = [attention, fusion, optimizers, idle_device]
