"""Finds time that a job need not spend at all. Each detector reads a recording and yields findings."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from outpace.diagnose.finding import Finding
from outpace.diagnose.recording import Recording, Stay, Wait, split

Found = Iterator[Finding]
WORTH_SAYING = 0.03
_LOADING = re.compile(r"batch|load|data|sampl|collate|fetch|(?<!th)read|next|getitem|tokeni|augment", re.IGNORECASE)
_PASSES = ("forward", "backward", "optimizer")
_READ_LATER = "If the value is only logged, keep it as a tensor and read it less often."
_SYNC_ADVICE = {
    "synchronize": "If it is only there for timing, call it less often.",
    "validate_args": "`torch.distributions` checks its arguments. `validate_args=False` turns that off.",
    "bool": "A condition reads a tensor. If it only chooses between values, `torch.where` needs no wait.",
    "equal": "If it is only a check, make it less often.",
    **dict.fromkeys(
        ("nonzero", "masked_select", "_unique2", "x[mask]"),
        "The result's size depends on the data. A mask of fixed shape, as in `torch.where`, needs no wait.",
    ),
}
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


def _loading_stays(seen: Recording) -> list[Stay]:
    """Return the stays in a DataLoader, or in a function that is named like one and calls no model."""
    learning = {operator.place for operator in seen.operators if operator.backward}
    training = {name for stay in seen.stacks.stays if stay.phase in _PASSES for name in stay.callers.split()}

    def is_loading(stay: Stay) -> bool:
        named = any(_LOADING.search(name) for name in set(stay.callers.split()) - training)
        return stay.phase == "data" or (stay.phase == "between" and named and stay.place not in learning)

    return list(filter(is_loading, seen.stacks.stays))


def _line_to_change(seen: Recording, stay: Stay) -> str:
    """Return the job's own line, unless that only starts a library's training loop."""
    runs_the_loop = any(other.own == stay.own and other.phase in _PASSES for other in seen.stacks.stays)
    return stay.place if runs_the_loop or not stay.own else stay.own


def _loader_advice(seen: Recording) -> str:
    workers = max((loader.workers for loader in seen.sites.loaders), default=0)
    if workers >= seen.cores:
        return "Its workers already fill the cores, so make each batch cheaper, or do that work once beforehand."
    advice = f"Prepare batches in {'more ' * bool(workers)}DataLoader workers, or do that work once beforehand."
    if not workers and any(loader.iterable for loader in seen.sites.loaders):
        advice += " An iterable dataset must split itself among the workers."
    return advice


def loading(seen: Recording) -> Found:
    stays = [(_line_to_change(seen, stay), stay) for stay in _loading_stays(seen)]
    seconds: dict[str, float] = defaultdict(float)
    for line, stay in stays:
        seconds[line] += _own_seconds(seen, stay.seconds)
    share = seen.on_the_host(sum(seconds.values()) / seen.update_seconds)
    if share <= WORTH_SAYING or sum(seconds.values()) <= _HOST_SECONDS:
        return
    place = max(seconds, key=lambda place: seconds[place])
    if any(line == place and stay.phase == "data" for line, stay in stays):
        title = "Training waits for its data loader"
        advice = _loader_advice(seen)
    else:
        title = f"Training waits for `{split(place)[2]}` between its passes"
        advice = "If that makes batches which do not depend on the model, make them ahead or in another process."
    yield Finding(kind="loader_stall", title=title, place=place, share=share, advice=advice)


def host_work(seen: Recording) -> Found:
    """Find lines that take far longer than their operators do."""
    computing: dict[str, float] = defaultdict(float)
    if seen.is_labelled:
        for operator in seen.operators:
            computing[operator.place] += operator.seconds * (not operator.backward and seen.on_cpu)
    elif seen.dataflow.lines:
        computing.update({place: line.seconds * seen.on_cpu for place, line in seen.dataflow.lines.items()})
    else:
        return  # nothing says which lines run operators
    # The whole time of a compiled model is sampled at the line that calls it.
    phases = ("between", "forward") if seen.is_labelled else ("between",)
    explained = {wait.place for wait in seen.dataflow.waits} | {stay.place for stay in _loading_stays(seen)}
    sampled: dict[str, float] = defaultdict(float)
    for stay in seen.stacks.stays:
        if stay.phase in phases and not stay.in_torch and stay.place not in explained:
            sampled[stay.place] += _own_seconds(seen, stay.seconds)
    for place, whole in sampled.items():
        # The two times are of different updates, so a small excess may be noise.
        seconds = whole - computing[place]
        share = seen.on_the_host(seconds / seen.update_seconds)
        if share > _HOST_SHARE and seconds > max(_HOST_SECONDS, 2 * computing[place]):
            yield Finding(
                kind="host_work",
                title=f"One line takes {share:.0%} of the time, beyond its torch operators in a usual update",
                place=place,
                share=share,
                advice="It may be Python, I/O, a sleep or periodic work. Make it cheaper, or do it less often.",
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
            name += " and other modules" if name and len(modules) > 1 else ""
            callers = f", called from {', '.join(line.callers)}" if line.callers else ""
            yield Finding(
                kind="repeated",
                title=f"The same result is computed {line.times} times{f' in {name}' if name else ''}{callers}",
                place=place,
                share=sum(shares.values()),
                advice="Compute it once and use it again.",
            )


def _grouped_waits(seen: Recording) -> list[list[Wait]]:
    """Return the waits for the device, with those of one kind, count and function together."""
    copied = {wait.place for wait in seen.dataflow.waits if wait.kind == "cpu"}
    groups: dict[tuple[str, int, str, str], list[Wait]] = defaultdict(list)
    for wait in seen.dataflow.waits:
        # `x.cpu().numpy()` waits once.
        if wait.kind != "collective" and not (wait.kind in ("numpy", "tolist", "item") and wait.place in copied):
            file, _, function = split(wait.place)
            groups[wait.kind, wait.count, file, function].append(wait)
    return list(groups.values())


def syncs(seen: Recording) -> Found:
    explained = sum(finding.share for finding in (*gil(seen), *loading(seen), *host_work(seen)))
    idle = max(0.0, seen.idle_share - explained)
    does = "would make the host wait for an accelerator" if seen.on_cpu else "makes the host wait for the device"
    for wait, *others in _grouped_waits(seen):
        often = "in every update" if seen.dataflow.updates > 1 else "in the one update that was followed"
        if seen.micro_batches > 1 and wait.count % seen.micro_batches == 0:
            often = "on every micro-batch"
        lines = ", ".join(str(split(other.place)[1]) for other in others)
        also = f", as on line{'s' * (len(others) > 1)} {lines}" if others else ""
        places = {each.place for each in (wait, *others)}
        waited = sum(stay.seconds for stay in seen.stacks.stays if stay.place in places) / seen.update_seconds
        yield Finding(
            kind="sync",
            title=f"`{wait.kind}` {does} {often} ({wait.count} an update{also})",
            place=wait.place,
            # Once the queue has drained, the device idles until the host has refilled it.
            share=0.0 if seen.on_cpu else min(idle, 1.0 if waited > WORTH_SAYING / 3 else waited),
            advice=_SYNC_ADVICE.get(wait.kind, _READ_LATER) + " On this CPU there is no wait." * seen.on_cpu,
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
            advice="If the values are only summed or logged, add them up locally and reduce them once.",
        )
        exposed -= share
    if flow.reductions > 1 and seen.micro_batches > 1:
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
            advice="Try other bucket sizes, or `gradient_as_bucket_view`. " * bool(flow.reductions)
            + "More work between reductions hides more. Ranks with uneven work wait here too.",
        )


def recompute(seen: Recording) -> Found:
    if (share := seen.dataflow.recompute_share * (1 - seen.idle_share)) > WORTH_SAYING:
        yield Finding(
            kind="recompute",
            title=f"Recomputing activations takes {share:.0%} of the time",
            share=share,
            advice="Turn activation checkpointing off, or keep it for some layers only, if the memory allows.",
        )


DETECTORS: list[Callable[[Recording], Found]] = [gil, loading, host_work, repeats, syncs, communication, recompute]
