"""Finds time that a job need not spend at all. Each detector reads a recording and yields findings."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from outpace.diagnose.finding import Finding
from outpace.diagnose.recording import Recording, split

Found = Iterator[Finding]
WORTH_SAYING = 0.03
_LOADING = re.compile(r"batch|load|data|sampl|collate|fetch|read|next|getitem|tokeni|augment", re.IGNORECASE)
# Below these, the cost of calling torch at all would pass for a finding.
_HOST_SHARE, _HOST_SECONDS = 0.1, 0.002


def gil(seen: Recording) -> Found:
    for thread in seen.stacks.threads:
        if (share := seen.on_the_host(thread.seconds / seen.update_seconds)) > 2 * WORTH_SAYING:
            yield Finding(
                kind="gil",
                title=f"The thread {thread.name} holds the GIL {thread.seconds / seen.update_seconds:.0%} of the time"
                + (", by py-spy" if seen.spied else ", by its processor time"),
                place=thread.place,
                share=share,
                advice="Move its work to a process, or let it sleep or block. Each torch call waits for the GIL.",
            )


def _own_seconds(seen: Recording, seconds: float) -> float:
    """Without the wait for other threads, which slows every line alike."""
    return seconds * max(0.0, 1 - sum(thread.seconds for thread in seen.stacks.threads) / seen.update_seconds)


def host_work(seen: Recording) -> Found:
    """Time at a line beyond its operators'. A line with no backward pass may be making the batch with them."""
    computing: dict[str, float] = defaultdict(float)
    learning = {operator.place for operator in seen.operators if operator.backward}
    for operator in seen.operators:
        computing[operator.place] += operator.seconds * (not operator.backward and seen.on_cpu)
    waiting = {wait.place for wait in seen.dataflow.waits}
    loading: dict[str, float] = defaultdict(float)
    other: dict[str, float] = defaultdict(float)
    for stay in seen.stacks.stays:
        if stay.phase == "data" or (stay.phase == "between" and _LOADING.search(stay.callers)):
            loading[stay.place] += _own_seconds(seen, stay.seconds) * (
                stay.phase == "data" or stay.place not in learning
            )
        elif stay.phase in ("between", "forward") and not stay.in_torch and stay.place not in waiting:
            other[stay.place] += _own_seconds(seen, stay.seconds)
    share = seen.on_the_host(sum(loading.values()) / seen.update_seconds)
    if share > WORTH_SAYING and sum(loading.values()) > _HOST_SECONDS:
        workers = max((loader.workers for loader in seen.sites.loaders), default=0)
        yield Finding(
            kind="loader_stall",
            title=f"Training waits for its data loader {share:.0%} of the time",
            place=max(loading, key=lambda place: loading[place]),
            share=share,
            advice=f"Prepare batches in {'more ' * bool(workers)}DataLoader workers, or do that work once beforehand.",
        )
    for place, seconds in other.items():
        seconds -= computing[place]
        if (share := seen.on_the_host(seconds / seen.update_seconds)) > _HOST_SHARE and seconds > _HOST_SECONDS:
            yield Finding(
                kind="host_work",
                title=f"One line spends {share:.0%} of the time outside torch's operators",
                place=place,
                share=share,
                advice="Vectorise it, do it less often, or move it out of the loop. It may be Python, I/O or a sleep.",
            )


def repeats(seen: Recording) -> Found:
    by_function: dict[tuple[str, str], dict[str, float]] = defaultdict(dict)
    for place, line in seen.dataflow.lines.items():
        if line.repeated_seconds:
            file, _, function = split(place)
            repeated = line.repeated_seconds / line.seconds
            by_function[file, function][place] = seen.line_shares.get(place, 0.0) * repeated
    for shares in by_function.values():
        place = max(shares, key=lambda place: shares[place])
        line = seen.dataflow.lines[place]
        if sum(shares.values()) > WORTH_SAYING / 3:
            modules = Counter(op.layer for op in seen.operators if op.place == place)
            name = modules.most_common(1)[0][0]
            callers = f", called from {', '.join(line.callers)}" if line.callers else ""
            yield Finding(
                kind="repeated",
                title=f"The same result is computed {line.times} times{f' in {name}' if name else ''}{callers}",
                place=place,
                share=sum(shares.values()),
                advice="Compute it once and use it again.",
            )


def syncs(seen: Recording) -> Found:
    idle = max(0.0, seen.on_the_host(1.0) - sum(finding.share for finding in (*gil(seen), *host_work(seen))))
    for wait in [wait for wait in seen.dataflow.waits if wait.kind != "collective"]:
        often = "on every micro-batch" if wait.count >= seen.micro_batches > 1 else "in every update"
        waited = sum(stay.seconds for stay in seen.stacks.stays if stay.place == wait.place) / seen.update_seconds
        free = " It costs nothing on this CPU, but stalls an accelerator." if seen.on_cpu else ""
        yield Finding(
            kind="sync",
            title=f"`{wait.kind}` syncs the host with the device {often} ({wait.count} an update)",
            place=wait.place,
            # Once the queue has drained, the device idles until the host has refilled it.
            share=0.0 if seen.on_cpu else min(idle, 1.0 if waited > WORTH_SAYING / 3 else waited),
            advice=f"Keep the value as a tensor, and read it only when it is logged.{free}",
        )


def communication(seen: Recording) -> Found:
    exposed, flow = seen.phase_shares.get("communication", 0.0), seen.dataflow
    calls = [wait for wait in flow.waits if wait.kind == "collective" and wait.count > 1]
    waited = {
        call.place: sum(s.seconds for s in seen.stacks.stays if s.place == call.place and s.phase == "communication")
        for call in calls
    }
    for call in calls:
        yield Finding(
            kind="sync",
            title=f"The ranks sync in a collective {call.count} times an update",
            place=call.place,
            share=(share := min(exposed, waited[call.place] / seen.update_seconds)),
            advice="Add the values up locally, and reduce them once, or only when they are logged.",
        )
        exposed -= share
    if flow.reductions > 1:
        yield Finding(
            kind="sync",
            title=f"DDP syncs the gradients on every micro-batch ({flow.reductions} an update)",
            place=flow.reduced_at,
            share=exposed * (1 - 1 / flow.reductions),
            advice="Run all micro-batches but the last under `model.no_sync()`.",
        )
        exposed /= flow.reductions
    if exposed > WORTH_SAYING:
        yield Finding(
            kind="communication",
            title=f"Communication that no computation hides takes {exposed:.0%} of the time",
            share=exposed,
            advice="Try other bucket sizes, `gradient_as_bucket_view`, or more work between reductions. "
            "Ranks with uneven work wait here too.",
        )


def recompute(seen: Recording) -> Found:
    if (share := seen.dataflow.recompute_share * sum(seen.line_shares.values())) > WORTH_SAYING:
        yield Finding(
            kind="recompute",
            title=f"Recomputing activations takes {share:.0%} of the time",
            share=share,
            advice="Turn activation checkpointing off, or keep it for some layers only, if the memory allows.",
        )


DETECTORS: list[Callable[[Recording], Found]] = [gil, host_work, repeats, syncs, communication, recompute]
