"""Are the same numbers computed?"""

import math
from dataclasses import replace

import numpy as np

from outpace.units import count
from outpace.verify import causes, tolerance
from outpace.verify import precision as formats
from outpace.verify.case import Case, Runs
from outpace.verify.evidence import Array, Audit, unpack
from outpace.verify.tolerance import FACTOR, Drift, envelope, ratio
from outpace.verify.verdict import Finding, within


def loss(case: Case) -> Finding:
    runs = case.compared
    if not any(update.losses for rank in runs.baseline.ranks for update in rank.updates):
        return Finding("unchecked", "no loss was seen: the job never calls `backward` on a scalar")
    ours, moved, theirs = (a.losses()[: runs.length] for a in (runs.baseline, runs.perturbed, runs.candidate))
    unit = runs.unit
    # A loss may be a difference of larger terms, and pass through zero.
    allowed = FACTOR * np.maximum(envelope(np.abs(moved - ours), runs.steered), unit * envelope(np.abs(ours)))
    allowed *= tolerance.inheritance(runs)
    departed = ~(np.abs(theirs - ours) <= allowed)
    if departed.any():
        i = int(departed.argmax())
        values = f"{theirs[i]:.7g}, not {ours[i]:.7g} ± {allowed[i]:.1e}"
        return Finding("fail", f"at update {i + 1} the loss is {values}{runs.conditions}", i + 1)
    worst = ratio(np.abs(theirs - ours), np.abs(ours)).max()
    return Finding("pass", f"within {worst:.1e} of the baseline's over {count(runs.length, 'update')}{runs.conditions}")


def gradients(case: Case) -> Finding:
    finding, runs = _compare(case, tolerance.gradients, "gradient"), case.compared
    # Clipping hides a wrong scale from the gradients that the optimizer gets.
    before, after = _norms_before_clipping(runs.baseline, runs), _norms_before_clipping(runs.candidate, runs)
    departed = (np.abs(after - before) > FACTOR * tolerance.whole_drift(runs) * before) & (before * after > 0)
    if departed.any() and (i := int(departed.argmax())) + 1 < (finding.update or np.inf):
        norm = f"the gradient norm before clipping is {after[i]:.6g}, not {before[i]:.6g}"
        return Finding("fail", f"at update {i + 1} {norm}. Likely cause: the loss is scaled differently", i + 1)
    return finding


def _norms_before_clipping(audit: Audit, runs: Runs) -> Array:
    clips = [update.clips for update in audit.ranks[0].updates[: runs.length]]
    return np.nan_to_num([sum(clip.norm or 0.0 for clip in found) for found in clips], nan=0.0, posinf=0.0)


def weights(case: Case) -> Finding:
    finding, runs = _compare(case, tolerance.weight_updates, "weight update"), case.compared
    if finding.status == "fail" or runs.baseline.length != runs.candidate.length:
        return finding
    ours, moved, theirs = (audit.ranks[0].state for audit in (runs.baseline, runs.perturbed, runs.candidate))
    for name in [name for name in ours if name in moved and name in theirs]:
        before = unpack(ours[name])
        measured, error = (np.linalg.norm(unpack(other[name]) - before) for other in (moved, theirs))
        if error > FACTOR * max(float(measured), runs.unit * before[0]):
            cause = "running statistics or averaged weights are updated differently"
            return Finding("fail", f"after update {runs.length}, {name} differs. Likely cause: {cause}", runs.length)
    return finding


def _compare(case: Case, table: tolerance.Table, noun: str) -> Finding:
    runs = case.compared
    unit = runs.unit
    drifts = []
    for ranks in zip(runs.baseline.ranks, runs.perturbed.ranks, runs.candidate.ranks, strict=False):
        names = [name for name, parameter in ranks[0].parameters.items() if parameter.trainable]
        ours, moved, theirs = (table(rank, names, runs.length) for rank in ranks)
        drift = Drift.of(names, ours, moved, theirs, runs)
        if table is tolerance.weight_updates and unit > formats.FULL_PRECISION and not runs.steered:
            elements = {name: max(1, math.prod(ranks[0].parameters[name].shape)) for name in names}
            drift = drift.allowing_sign_flips(elements, unit)
            halves = {name: elements[name] for name in formats.stored_in_16_bits(runs.baseline) & elements.keys()}
            if halves and runs.also_steered:
                drift = drift.allowing_rounded_steps(halves)
        if table is tolerance.gradients:
            drift = replace(drift, allowed=drift.allowed * tolerance.inheritance(runs)[:, None])
        drifts.append(drift)
    for number, drift in enumerate(drifts):
        if drift.exceeded.any():
            index = int(drift.exceeded.any(axis=1).argmax())
            where = _departure(drift, index, noun + (f" on rank {number}" if number else ""))
            cause = causes.of_weights(drift, index) if noun != "gradient" else causes.of_gradients(drift, index, runs)
            return Finding("fail", f"{where}{runs.conditions}. Likely cause: {cause}", index + 1)
    # Zero against zero, as in a warm-up's first update, is no evidence.
    allowed, errors = drifts[0].typical(drifts[0].allowed), drifts[0].typical(drifts[0].error)
    if not len(allowed):
        return Finding("unchecked", f"every {noun} of the baseline is zero")
    tensors = count(len(drifts[0].names), "tensor")
    limits = "".join(f"; {limit}" for limit in case.limits)
    if case.rules > 1 and not any(drift.error.any() for drift in drifts):
        return Finding("pass", f"identical at every update, over {tensors}{runs.conditions}{limits}")
    if allowed.min() >= 1:
        return Finding("unchecked", f"rounding alone moves the baseline too far to show a wrong {noun}{limits}")
    return Finding(
        "pass",
        (
            f"typical error {errors[0]:.1e} at first (allowed {allowed[0]:.1e}) and {errors[-1]:.1e} at the end "
            f"(allowed {allowed[-1]:.1e}), over {tensors}{runs.conditions}{limits}"
        ),
    )


def _departure(drift: Drift, index: int, noun: str) -> str:
    column = int(np.nan_to_num(ratio(drift.error[index], drift.allowed[index]), nan=np.inf).argmax())
    size, error, allowed = (values[index, column] for values in (drift.size, drift.error, drift.allowed))
    by = f"by {error / size:.1e} of its size (allowed {allowed / size:.1e})" if size else "from zero"
    share = f"{int(drift.exceeded[index].sum())} of {len(drift.names)} tensors differ"
    return f"at update {index + 1} the {noun} of {drift.names[column]} differs {by}; {share}"


def is_bitwise(runs: Runs) -> bool:
    def numbers(audit: Audit) -> object:
        return [[(sum(u.losses), u.gradients, u.weights) for u in r.updates[: runs.length]] for r in audit.ranks]

    return numbers(runs.baseline) == numbers(runs.candidate)


def precision(case: Case) -> Finding:
    if change := other_formats(case):
        allowed = within("precision", case.terms.allow)
        return Finding("pass", change) if allowed else Finding("fail", f"{change}; `--allow precision` permits that")
    if case.terms.allow == "bitwise" and not is_bitwise(case.real):
        return Finding("fail", "the numbers are not identical, which `--allow bitwise` asks for")
    before, after = (", ".join(audit.ranks[0].attention_kernels) for audit in (case.real.baseline, case.real.candidate))
    kernels = f"; SDPA may use {after}" * bool(after) + f", and in the baseline {before}" * (before != after)
    return Finding("pass", f"both use {', '.join(sorted(formats.census(case.real.baseline)))}{kernels}")


def other_formats(case: Case) -> str | None:
    """Return how the number formats of the two sides differ, if they do."""
    baseline, candidate = case.real.baseline, case.real.candidate
    ours, theirs = (", ".join(sorted(formats.census(audit))) for audit in (baseline, candidate))
    if ours != theirs:
        return f"the candidate uses {theirs}, and the baseline {ours}"
    return formats.recast(baseline, candidate) if case.rules > 1 else None


def replicas(case: Case) -> Finding:
    baseline, candidate = case.real.baseline, case.real.candidate
    if len(candidate.ranks) == 1:
        return Finding("not_applicable", "the job has one rank")
    if _first_disagreement(baseline):
        return Finding("not_applicable", "the baseline's ranks hold different weights; each is compared with its own")
    if found := _first_disagreement(candidate):
        return Finding("fail", f"{found[1]}: a gradient was not synchronised", found[0])
    return Finding("pass", f"{count(len(candidate.ranks), 'rank')} hold the same weights after every update")


def _first_disagreement(audit: Audit) -> tuple[int, str] | None:
    for index in range(audit.length):
        first = audit.ranks[0].updates[index].weights
        for number, rank in enumerate(audit.ranks[1:], 1):
            for name, packed in rank.updates[index].weights.items():
                if packed != first.get(name):
                    return index + 1, f"after update {index + 1}, ranks 0 and {number} disagree on {name}"
    return None
