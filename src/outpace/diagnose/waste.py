"""Finds time that a job need not spend at all. A detector yields findings from a recording."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from outpace.diagnose.finding import Finding
from outpace.diagnose.recording import LineTime, Recording, Wait, split

Found = Iterator[Finding]
WORTH_SAYING = 0.03
_LOADING = re.compile(
    r"batch|load|data|sampl|collate|fetch|(?<!th)read|next|getitem|tokeni|augment", re.IGNORECASE
)
_PASSES = ("forward", "backward", "optimizer")
_READ_LATER = "If the value is only logged, keep it as a tensor and read it less often."
_SYNC_ADVICE = {
    "synchronize": "If it is only there for timing, call it less often.",
    "validate_args": (
        "`torch.distributions` checks its arguments. `validate_args=False` turns that off."
    ),
    "bool": (
        "A condition reads a tensor. "
        "If it only chooses between values, `torch.where` needs no wait."
    ),
    "equal": "If it is only a check, make it less often.",
    **dict.fromkeys(
        ("nonzero", "masked_select", "_unique2", "x[mask]"),
        (
            "The result's size depends on the data. "
            "A mask of fixed shape, as in `torch.where`, needs no wait."
        ),
    ),
}
# Below these, the cost of calling torch at all would pass for a finding.
_HOST_SHARE = 0.1
_HOST_SECONDS = 0.002


def gil(seen: Recording) -> Found:
    """Find other threads that hold the GIL while the training thread needs it."""
    for thread in seen.stacks.threads:
        held = thread.seconds / seen.update_seconds
        if (share := seen.on_the_host(held)) > 2 * WORTH_SAYING:
            method = "py-spy" if seen.spied else "its processor time"
            yield Finding(
                kind="gil",
                title=f"The thread {thread.name} holds the GIL {held:.0%} of the time, by {method}",
                location=thread.location,
                share=share,
                advice=(
                    "Move its work to a process, or let it sleep or block. "
                    "Each torch call waits for the GIL."
                ),
            )


def _own_seconds(seen: Recording, seconds: float) -> float:
    """Return the time without the wait for other threads, which slows every line alike."""
    held = sum(thread.seconds for thread in seen.stacks.threads) / seen.update_seconds
    return seconds * max(0.0, 1 - held)


def _loading_times(seen: Recording) -> list[LineTime]:
    """Return the times in a DataLoader, or in a function named like one that calls no model."""
    differentiated = {operator.location for operator in seen.operators if operator.backward}
    training = {
        name
        for spent in seen.stacks.stays
        if spent.phase in _PASSES
        for name in spent.callers.split()
    }

    def is_loading(spent: LineTime) -> bool:
        named = any(_LOADING.search(name) for name in set(spent.callers.split()) - training)
        return spent.phase == "data" or (
            spent.phase == "between" and named and spent.location not in differentiated
        )

    return list(filter(is_loading, seen.stacks.stays))


def _line_to_change(seen: Recording, spent: LineTime) -> str:
    """Return the job's own line, unless that only starts a library's training loop."""
    runs_the_loop = any(
        other.own == spent.own and other.phase in _PASSES for other in seen.stacks.stays
    )
    return spent.location if runs_the_loop or not spent.own else spent.own


def _loader_advice(seen: Recording) -> str:
    workers = max((loader.workers for loader in seen.sites.loaders), default=0)
    if any(loader.takes_a_list for loader in seen.sites.loaders):
        return "Its dataset is read sample by sample. Index it with a whole batch at once."
    if workers >= seen.cores:
        return (
            "Its workers already fill the cores, "
            "so make each batch cheaper, or do that work once beforehand."
        )
    more = "more " if workers else ""
    advice = f"Prepare batches in {more}DataLoader workers, or do that work once beforehand."
    if not workers and any(loader.iterable for loader in seen.sites.loaders):
        advice += " An iterable dataset must split itself among the workers."
    return advice


def loading(seen: Recording) -> Found:
    """Find where training waits for its batches."""
    times = [(_line_to_change(seen, spent), spent) for spent in _loading_times(seen)]
    seconds: dict[str, float] = defaultdict(float)
    for line, spent in times:
        seconds[line] += _own_seconds(seen, spent.seconds)
    share = seen.on_the_host(sum(seconds.values()) / seen.update_seconds)
    if share <= WORTH_SAYING or sum(seconds.values()) <= _HOST_SECONDS:
        return
    location = max(seconds, key=lambda location: seconds[location])
    if any(line == location and spent.phase == "data" for line, spent in times):
        title = "Training waits for its data loader"
        advice = _loader_advice(seen)
    else:
        title = f"Training waits for `{split(location)[2]}` between its passes"
        advice = (
            "If that makes batches which do not depend on the model, "
            "make them ahead or in another process."
        )
    yield Finding(kind="loader_stall", title=title, location=location, share=share, advice=advice)


def host_work(seen: Recording) -> Found:
    """Find lines that take far longer than their operators do."""
    computing: dict[str, float] = defaultdict(float)
    if seen.is_labelled:
        for operator in seen.operators:
            if seen.on_cpu and not operator.backward:
                computing[operator.location] += operator.seconds
    elif seen.dataflow.lines:
        for location, line in seen.dataflow.lines.items():
            computing[location] = line.seconds if seen.on_cpu else 0.0
    else:
        return  # nothing says which lines run operators
    # The whole time of a compiled model is sampled at the line that calls it.
    phases = ("between", "forward") if seen.is_labelled else ("between",)
    explained = {wait.location for wait in seen.dataflow.waits}
    explained |= {spent.location for spent in _loading_times(seen)}
    sampled: dict[str, float] = defaultdict(float)
    for spent in seen.stacks.stays:
        if spent.phase in phases and not spent.in_torch and spent.location not in explained:
            sampled[spent.location] += _own_seconds(seen, spent.seconds)
    for location, whole in sampled.items():
        # The two times are of different updates, so a small excess may be noise.
        seconds = whole - computing[location]
        share = seen.on_the_host(seconds / seen.update_seconds)
        if share > _HOST_SHARE and seconds > max(_HOST_SECONDS, 2 * computing[location]):
            yield Finding(
                kind="host_work",
                title=(
                    f"One line takes {share:.0%} of the time, "
                    "beyond its torch operators in a usual update"
                ),
                location=location,
                share=share,
                advice=(
                    "It may be Python, I/O, a sleep or periodic work. "
                    "Make it cheaper, or do it less often."
                ),
            )


def repeats(seen: Recording) -> Found:
    """Find functions that compute the same result more than once."""
    by_function: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for location, line in seen.dataflow.lines.items():
        if line.repeated_seconds:
            file, _, function = split(location)
            repeated = line.repeated_seconds / line.seconds
            by_function[file, function][location] = seen.line_shares.get(location, 0.0) * repeated
    for shares in by_function.values():
        location = max(shares, key=lambda location: shares[location])
        line = seen.dataflow.lines[location]
        if sum(shares.values()) > WORTH_SAYING / 3:
            modules = Counter(op.layer for op in seen.operators if op.location == location)
            name = modules.most_common(1)[0][0]
            name += " and other modules" if name and len(modules) > 1 else ""
            where = f" in {name}" if name else ""
            callers = f", called from {', '.join(line.callers)}" if line.callers else ""
            yield Finding(
                kind="repeated",
                title=f"The same result is computed {line.times} times{where}{callers}",
                location=location,
                share=sum(shares.values()),
                advice="Compute it once and use it again.",
            )


def _grouped_waits(seen: Recording) -> list[list[Wait]]:
    """Return the waits for the device, with those of one kind, count and function together."""
    copied = {wait.location for wait in seen.dataflow.waits if wait.kind == "cpu"}
    groups: dict[tuple[str, int, str, str], list[Wait]] = defaultdict(list)
    for wait in seen.dataflow.waits:
        # `x.cpu().numpy()` waits once.
        if wait.kind != "collective" and not (
            wait.kind in ("numpy", "tolist", "item") and wait.location in copied
        ):
            file, _, function = split(wait.location)
            groups[wait.kind, wait.count, file, function].append(wait)
    return list(groups.values())


def syncs(seen: Recording) -> Found:
    """Find calls that make the host wait for the device."""
    explained = sum(finding.share for finding in (*gil(seen), *loading(seen), *host_work(seen)))
    idle = max(0.0, seen.idle_share - explained)
    does = (
        "would make the host wait for an accelerator"
        if seen.on_cpu
        else "makes the host wait for the device"
    )
    for wait, *others in _grouped_waits(seen):
        often = (
            "in every update"
            if seen.dataflow.updates > 1
            else "in the one update that was followed"
        )
        if seen.micro_batches > 1 and wait.count % seen.micro_batches == 0:
            often = "on every micro-batch"
        lines = ", ".join(str(split(other.location)[1]) for other in others)
        noun = "lines" if len(others) > 1 else "line"
        also = f", as on {noun} {lines}" if others else ""
        locations = {each.location for each in (wait, *others)}
        waited = (
            sum(spent.seconds for spent in seen.stacks.stays if spent.location in locations)
            / seen.update_seconds
        )
        advice = _SYNC_ADVICE.get(wait.kind, _READ_LATER)
        if seen.on_cpu:
            advice += " On this CPU there is no wait."
        yield Finding(
            kind="sync",
            title=f"`{wait.kind}` {does} {often} ({wait.count} an update{also})",
            location=wait.location,
            # Once the queue has drained, the device idles until the host has refilled it.
            share=0.0 if seen.on_cpu else min(idle, 1.0 if waited > WORTH_SAYING / 3 else waited),
            advice=advice,
        )


def communication(seen: Recording) -> Found:
    """Find needless syncs between ranks, and communication that does not overlap computation."""
    exposed = seen.phase_shares.get("communication", 0.0)
    flow = seen.dataflow
    calls = [wait for wait in flow.waits if wait.kind == "collective" and wait.count > 1]
    waited = {
        call.location: sum(
            s.seconds
            for s in seen.stacks.stays
            if s.location == call.location and s.phase == "communication"
        )
        for call in calls
    }
    for call in calls:
        share = min(exposed, waited[call.location] / seen.update_seconds)
        yield Finding(
            kind="sync",
            title=f"The ranks sync in a collective {call.count} times an update",
            location=call.location,
            share=share,
            advice=(
                "If the values are only summed or logged, add them up locally and reduce them once."
            ),
        )
        exposed -= share
    if flow.reductions > 1 and seen.micro_batches > 1:
        yield Finding(
            kind="sync",
            title=f"DDP syncs the gradients on every micro-batch ({flow.reductions} an update)",
            location=flow.reduced_at,
            share=exposed * (1 - 1 / flow.reductions),
            advice="Run all micro-batches but the last under `model.no_sync()`.",
        )
        exposed /= flow.reductions
    if exposed > WORTH_SAYING:
        advice = "More work between reductions hides more. Ranks with uneven work wait here too."
        if flow.reductions:
            advice = "Try other bucket sizes, or `gradient_as_bucket_view`. " + advice
        yield Finding(
            kind="communication",
            title=f"Communication that no computation hides takes {exposed:.0%} of the time",
            share=exposed,
            advice=advice,
        )


def recompute(seen: Recording) -> Found:
    """Find the time that activation checkpointing costs."""
    if (share := seen.dataflow.recompute_share * (1 - seen.idle_share)) > WORTH_SAYING:
        yield Finding(
            kind="recompute",
            title=f"Recomputing activations takes {share:.0%} of the time",
            share=share,
            advice=(
                "Turn activation checkpointing off, "
                "or keep it for some layers only, if the memory allows."
            ),
        )


DETECTORS: list[Callable[[Recording], Found]] = [
    gil,
    loading,
    host_work,
    repeats,
    syncs,
    communication,
    recompute,
]
