"""Finds where a job does not get the compilation, kernels or number formats that it asked for."""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Callable

from outpace.diagnose import hot_spots
from outpace.diagnose.finding import Finding
from outpace.diagnose.recording import Format, Recording
from outpace.diagnose.waste import Found

_SLOW_PATH = re.compile(
    r"fall(s|ing)?[ -]?back|\bslow(er)?\b|fast[ -]?path|performance"
    r"|not (available|compiled|supported).*(using|instead)"
    r"|is incompatible with|\bdisabling\b|hit config\.(recompile|cache_size)_limit",
    re.IGNORECASE,
)
_WARNING = re.compile(
    r"warn|^(\[\w+\]:)?W\d{4}|^\[transformers\]|fast[ -]?path|falling back", re.IGNORECASE
)
_BITS = {"float64": 64, "float32": 32, "bfloat16": 16, "float16": 16}
_MOST_WARNINGS = 5


def slow_path_warnings(output: str) -> list[str]:
    """Return the first few distinct warnings in a job's output that tell of a slow path."""
    lines = (
        line.strip()
        for line in output.splitlines()
        if _WARNING.search(line) and _SLOW_PATH.search(line)
    )
    texts = (
        textwrap.shorten(re.sub(r"^\S+\.py:\d+: ", "", line), 240)
        for line in lines
        if not line.startswith("warnings.warn")
    )
    return list(dict.fromkeys(texts))[:_MOST_WARNINGS]


def warnings(seen: Recording) -> Found:
    for text in seen.warnings:
        yield Finding(
            kind="slow_path",
            title=f'The job warns: "{text}"',
            advice="Check whether training takes that path.",
        )


def compilation(seen: Recording) -> Found:
    sites = seen.sites
    unfused = hot_spots.unfused_share(seen)
    if sites.compile_calls and not sites.graphs:
        if sites.compiler_disabled:
            advice = "Unset TORCHDYNAMO_DISABLE."
        else:
            advice = (
                "Call what it returns, as `model(x)`. "
                "`model.compile()` skips a model made only of torch's classes."
            )
        yield Finding(
            kind="unused_fast_path",
            title="`torch.compile` is called, but nothing compiled ever runs in the first updates",
            location=sites.compile_calls[0],
            share=unfused,
            advice=advice,
        )
    breaks = {found.location: found for found in sites.graph_breaks}
    for found in breaks.values():
        yield Finding(
            kind="graph_break",
            title=f"The compiled graph breaks: {found.reason}",
            location=found.location,
            share=unfused,
            advice=(
                "Move that out of the compiled code, "
                "or write it with tensor operators such as `torch.where`."
            ),
        )
    compiling = seen.stacks.compile_seconds / seen.update_seconds
    for found in sites.recompiles:
        if found.count > 1 or compiling:
            yield Finding(
                kind="recompile",
                title=f"Compiled {found.count + 1} times, lastly since {found.reason}",
                location=found.location,
                share=compiling,
                advice=(
                    "Pad to a few fixed shapes, pass changing numbers as tensors, "
                    "or compile with `dynamic=True`."
                ),
            )


def _unfused_attention(seen: Recording) -> set[str]:
    return {op.location for op in seen.operators if op.name == "_scaled_dot_product_attention_math"}


def kernels(seen: Recording) -> Found:
    for location in sorted(_unfused_attention(seen)):
        yield Finding(
            kind="unused_fast_path",
            title="`scaled_dot_product_attention` falls back to its unfused form",
            location=location,
            share=seen.line_shares[location] if location else 0.0,
            advice=(
                "Fused kernels need four dimensions and a supported dtype and head size; "
                "on CPU, no dropout either."
            ),
        )
    for site in seen.sites.optimizers if seen.operators else ():
        if (
            site.fused
            and site.fusable
            and not seen.sites.graphs
            and not any(op.name.startswith("_fused_") for op in seen.operators)
        ):
            yield Finding(
                kind="unused_fast_path",
                title=f"{site.rule} is given `fused=True`, but no fused kernel runs",
                location=site.location,
                share=seen.phase_shares.get("optimizer", 0.0),
                advice="Check whether a parameter group or a restored state turns it off.",
            )
    products = {found.dtype for found in seen.dataflow.formats if found.product}
    if seen.dataflow.autocast and products == {"float32"}:
        yield Finding(
            kind="unused_fast_path",
            title="Autocast is on, but every matrix product runs in float32",
            share=hot_spots.product_share(seen) / 2,
            advice=(
                "Look for an inner `autocast(enabled=False)`, "
                "or operators that autocast leaves in float32."
            ),
        )


def precision(seen: Recording) -> Found:
    """Find layers that compute in another number format than the rest.

    Small operators in float32 do not count in a 16-bit job: mixed precision keeps them so by
    design.
    """
    upcast_by_torch = _unfused_attention(seen)  # which has a finding of its own
    formats = [found for found in seen.dataflow.formats if found.location not in upcast_by_torch]
    products = [found for found in formats if found.product]
    counted = "matrix products" if products else "operators"
    counts: Counter[str] = Counter()
    for found in products or formats:
        counts[found.dtype] += found.count
    usual = max(counts, key=lambda dtype: (counts[dtype], dtype == "float32"), default="")
    odd: dict[str, list[Format]] = defaultdict(list)
    for found in formats:
        by_design = found.dtype == "float32" and _BITS.get(usual) == 16 and not found.product
        if found.dtype != usual and not by_design and found.dtype in _BITS:
            odd[found.dtype].append(found)
    for dtype, found_in in odd.items():
        lower = _BITS[dtype] < _BITS.get(usual, 32)
        modules = list(dict.fromkeys(f.module for f in found_in))
        named = ", ".join(modules[:3]) + (" and more" if len(modules) > 3 else "")
        verb = "computes" if len(modules) == 1 else "compute"
        locations = {(found.module, found.location) for found in found_in}
        seconds = sum(op.seconds for op in seen.operators if (op.module, op.location) in locations)
        yield Finding(
            kind="precision",
            title=f"{named} {verb} in {dtype}, most {counted} in {usual}",
            location=found_in[0].location,
            share=0.0 if lower else seconds / seen.whole_seconds,
            advice=(
                "Check that it is meant: it has fewer digits."
                if lower
                else f"Use {usual} there, if that is enough."
            ),
            wrong=lower,
        )


DETECTORS: list[Callable[[Recording], Found]] = [warnings, compilation, kernels, precision]
