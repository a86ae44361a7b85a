"""Finds the usual causes of a slow job: Python loops, copies, padding and needless results."""

from collections import defaultdict
from collections.abc import Callable

from outpace.diagnose.finding import Finding
from outpace.diagnose.recording import Loop, Recording, split
from outpace.diagnose.waste import WORTH_SAYING, Found
from outpace.units import size

_FEWEST_REPEATS = 4
_MANY_REPEATS = 16
_SMALL_OPERATOR_SECONDS = 1e-4
_LARGE_OPERATOR_SECONDS = 2e-3
_LEAST_SHARE = 0.1


def is_worth_batching(seen: Recording, loop: Loop) -> bool:
    """Return whether the loop's time goes to calling operators, more than to their arithmetic."""
    mean = seen.loop_share(loop) * seen.update_seconds / sum(loop.calls.values())
    if loop.is_recurrent:  # a loop over layers cannot be anything else
        return loop.times >= _MANY_REPEATS and not loop.calls_its_items
    return loop.times >= _FEWEST_REPEATS and mean < _LARGE_OPERATOR_SECONDS


def loops(seen: Recording) -> Found:
    for loop in seen.dataflow.loops:
        share = seen.loop_share(loop)
        if share < 2 * WORTH_SAYING or not is_worth_batching(seen, loop):
            continue
        if loop.is_recurrent:
            advice = (
                "Each step needs the one before. Compute what does not ahead of the loop, "
                "take the steps' inputs with one `unbind`, or compile the step."
            )
        elif loop.calls_its_items:
            advice = "Stack the modules' weights, and make one batched product."
        else:
            advice = "Do all iterations at once, with a batch dimension, an index or `torch.vmap`."
        yield Finding(
            kind="loop",
            title=f"A Python loop over `{loop.over}` repeats an operator {loop.times:,} times",
            location=loop.location,
            share=share,
            advice=advice,
        )


def _by_function(shares: dict[str, float]) -> list[dict[str, float]]:
    found: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for location, share in shares.items():
        file, _, function = split(location)
        found[file, function][location] = share
    return list(found.values())


def copies(seen: Recording) -> Found:
    """Find tensors that mostly repeat a smaller one, with the work that is done on them."""
    lines = seen.dataflow.lines
    makers = [location for location, line in lines.items() if line.copied_bytes]
    shares = seen.copy_shares
    if makers and (share := sum(shares.values())) > 2 * WORTH_SAYING:
        location = max(makers, key=lambda location: lines[location].copied_bytes)
        yield Finding(
            kind="copies",
            title=f"A tensor of {size(lines[location].copied_bytes)} only repeats a smaller one",
            location=location,
            share=share,
            advice="Broadcast it with `expand`. If a linear layer follows, apply that first.",
        )


def constants(seen: Recording) -> Found:
    for shares in _by_function(seen.constant_shares):
        if sum(shares.values()) > WORTH_SAYING:
            yield Finding(
                kind="constant",
                title="A tensor that depends only on sizes and constants is built at every call",
                location=max(shares, key=lambda location: shares[location]),
                share=sum(shares.values()),
                advice="Build it once, or use a plain number where it has only one value.",
            )


def padding(seen: Recording) -> Found:
    found = seen.dataflow.padding
    if found is None or (padded := found.padded / found.positions) < 2 * _LEAST_SHARE:
        return
    advice = "Pack the samples into one row, or batch those of like length."
    if 2 * found.in_empty_columns > found.padded:
        advice = "Pad only to the longest sample of each batch."
    yield Finding(
        kind="padding",
        title=f"{padded:.0%} of the tokens are padding",
        location=found.location,
        share=padded * seen.share_of_passes,
        advice=advice,
    )


def logits(seen: Recording) -> Found:
    found = seen.dataflow.logits
    if found and seen.ignored_logits_share > WORTH_SAYING:
        yield Finding(
            kind="logits",
            title=(
                f"{found.ignored / found.positions:.0%} of the positions that get logits "
                "have no label"
            ),
            location=found.location,
            share=seen.ignored_logits_share,
            advice="Select the labelled positions before the output layer.",
        )


def inference(seen: Recording) -> Found:
    """Find the time in evaluation and rollouts."""
    share = seen.phase_shares.get("evaluation", 0.0)
    calls = seen.dataflow.inference
    if tracked := seen.evaluations_with_gradients:
        yield Finding(
            kind="evaluation_gradients",
            title="The model is evaluated with gradients on, so it keeps every activation",
            location=tracked[0].location,
            share=share / 4,
            advice="Evaluate under `torch.no_grad()`.",
        )
    most = max(calls, key=lambda call: call.count, default=None)
    if share > 2 * _LEAST_SHARE and (most is None or most.count >= _FEWEST_REPEATS):
        how = f", in {most.count:,} calls of {most.rows:,} rows an update" if most else ""
        yield Finding(
            kind="inference",
            title=f"Evaluation or rollouts take {share:.0%} of the time{how}",
            location=most.location if most else "",
            share=share,
            advice="Give the model more samples or environments in each call.",
        )


def allocator(seen: Recording) -> Found:
    share = seen.stacks.kernel_share
    if seen.on_cpu and share > _LEAST_SHARE and seen.stacks.faults_per_second > 2e4:
        yield Finding(
            kind="allocator",
            title=f"The kernel takes {share:.0%} of the processor time, handing out fresh pages",
            share=share,
            advice="Let the allocator keep freed memory, or make fewer large temporary tensors.",
        )


def tiny_operators(seen: Recording) -> Found:
    """Find the function with the most operators, where they are small and in no costly loop."""
    looped = {
        line for loop in seen.dataflow.loops if is_worth_batching(seen, loop) for line in loop.calls
    }
    lines = seen.dataflow.lines
    small = {
        location: cost
        for location, cost in seen.line_costs.items()
        if location in lines.keys() - looped
        and cost * seen.update_seconds < _SMALL_OPERATOR_SECONDS * lines[location].calls
    }
    calls = sum(lines[location].calls for location in small)
    if calls > 200 and sum(small.values()) > 2 * _LEAST_SHARE:
        most = max(_by_function(small), key=lambda shares: sum(shares.values()))
        yield Finding(
            kind="tiny_operators",
            title=f"A forward pass calls {calls:,} tiny operators, most of all in this function",
            location=max(most, key=lambda location: most[location]),
            share=sum(small.values()),
            advice="Join them into fewer, larger ones, or compile the function.",
        )


DETECTORS: list[Callable[[Recording], Found]] = [
    loops,
    copies,
    constants,
    padding,
    logits,
    inference,
    allocator,
]
