"""Finds work that a job does need, but that could be done more cheaply."""

import re
from collections import defaultdict
from collections.abc import Callable

from outpace.diagnose.finding import Finding
from outpace.diagnose.recording import Operator, Recording, split
from outpace.diagnose.waste import Found

_PRODUCT = re.compile(
    r"(^|_)(mm|addmm|bmm|baddbmm|mv|matmul)_?$|conv(?!ert)|flash|efficient_att|cudnn|mkldnn"
    r"|rnn|Compiled"
)
_OWN_KERNEL = re.compile(
    r"embedding|sparse|coalesce|sort|topk|unique|nonzero|fft|linalg|cdist|grid_sampler|ctc"
)
"""Operators that a compiler calls as they are, or that have nothing to be fused with."""


def is_product(operator: Operator) -> bool:
    """Return whether the operator is a matrix product or another that fusion cannot speed up."""
    return bool(_PRODUCT.search(operator.name))


def product_share(seen: Recording) -> float:
    return sum(op.seconds for op in seen.operators if is_product(op)) / seen.whole_seconds


def emulated_product_share(seen: Recording) -> float:
    """Return the share of an update in bf16 matrix products that the CPU has to emulate.

    These are torch's own products on a CPU without bf16 instructions.
    """
    if not (seen.on_cpu and seen.sites.emulates_bf16):
        return 0.0
    locations = {
        found.location
        for found in seen.dataflow.formats
        if found.product and found.dtype == "bfloat16"
    }
    products = [
        op
        for op in seen.operators
        if op.name in ("mm", "addmm", "bmm", "baddbmm") and op.location in locations
    ]
    return sum(op.seconds for op in products) / seen.whole_seconds


def _unfused(seen: Recording) -> list[Operator]:
    """Return the operators that fusion could speed up.

    Where operators have lines, return only those of the model and its loss.
    """
    differentiated = {op.location for op in seen.operators if op.backward and op.module == ""}
    return [
        op
        for op in seen.operators
        if not is_product(op)
        and not _OWN_KERNEL.search(op.name)
        and (not seen.is_labelled or op.module or (op.location and op.location in differentiated))
    ]


def unfused_share(seen: Recording) -> float:
    share = sum(op.seconds for op in _unfused(seen)) / seen.whole_seconds
    return share if seen.is_labelled else max(0.0, share - seen.phase_shares.get("optimizer", 0.0))


def hottest_outside_the_model(seen: Recording) -> tuple[str, float]:
    """Return a location and the unfused share of the job's costliest function that is no module's.

    The location is empty if that share is small.
    """
    shares: dict[tuple[str, str], float] = defaultdict(float)
    locations = {}
    for operator in _unfused(seen):
        file, _, function = split(operator.location)
        if not operator.module and seen.is_own(operator.location) and function.isidentifier():
            shares[file, function] += operator.seconds / seen.whole_seconds
            locations[file, function] = operator.location
    most = max(shares, key=lambda function: shares[function], default=None)
    return (locations[most], shares[most]) if most and shares[most] > 0.25 else ("", 0.0)


def attention(seen: Recording) -> Found:
    """Find a softmax between two batched products, in one module."""
    by_module: dict[tuple[str, str, str], list[Operator]] = defaultdict(list)
    for operator in seen.operators:
        if operator.location:
            file, _, function = split(operator.location)
            by_module[file, function, operator.layer].append(operator)
    for operators in by_module.values():
        products = [split(op.location)[1] for op in operators if op.name in ("bmm", "baddbmm")]
        lines = range(min(products), max(products) + 1) if products else range(0)
        between = [op for op in operators if split(op.location)[1] in lines]
        softmax = next((op for op in between if op.name == "_softmax"), None)
        if softmax is None or any("scaled_dot_product" in op.name for op in operators):
            continue
        if softmax.module_class == "MultiheadAttention":
            title = "`nn.MultiheadAttention` returns its weights, and so stores every score"
            advice = "If nothing reads the weights, pass `need_weights=False`."
        else:
            title = "A softmax stands between two matrix products, and every score is stored"
            advice = (
                "If it is dot-product attention and nothing reads the weights, "
                "use `F.scaled_dot_product_attention`."
            )
        if seen.on_cpu and any(op.name.startswith("bernoulli") for op in between):
            advice += (
                " On CPU it has no fused kernel with dropout, "
                "so expect a gain only on an accelerator."
            )
        share = sum(op.seconds for op in between) / seen.whole_seconds
        yield Finding(
            kind="attention", title=title, location=softmax.location, share=share, advice=advice
        )


def fusion(seen: Recording) -> Found:
    seconds: dict[str, float] = defaultdict(float)
    for operator in _unfused(seen):
        seconds[operator.location] += operator.seconds
    if seen.is_labelled and seconds:
        yield Finding(
            kind="fusion",
            title="Operators other than matrix products run one by one, most of all here",
            location=max(seconds, key=lambda location: seconds[location]),
            share=unfused_share(seen),
            advice=(
                "`torch.compile` may fuse them. "
                "It can gain more than this, by also saving the Python between them."
            ),
        )


def optimizers(seen: Recording) -> Found:
    unfused = [site for site in seen.sites.optimizers if site.fusable and not site.fused]
    for site in unfused[:1]:
        yield Finding(
            kind="optimizer",
            title=f"{site.rule} is not fused",
            location=site.location,
            share=seen.phase_shares.get("optimizer", 0.0),
            advice=(
                "Pass `fused=True` in place of `foreach=True`."
                if site.foreach
                else "Pass `fused=True`."
            ),
        )


def idle_device(seen: Recording) -> Found:
    if not seen.on_cpu:
        remedies = "CUDA graphs" if seen.sites.graphs else "`torch.compile` or CUDA graphs"
        yield Finding(
            kind="idle_device",
            title="The device waits for the host",
            share=seen.idle_share,
            advice=(
                "If no finding explains it, launch fewer kernels: "
                f"larger micro-batches, {remedies}."
            ),
        )


DETECTORS: list[Callable[[Recording], Found]] = [attention, fusion, optimizers, idle_device]
