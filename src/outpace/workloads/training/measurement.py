"""What the confirming pairs measured, beside the speedup."""

import math

import numpy as np

from outpace.diagnose.diagnosis import phase_shares
from outpace.journal.records import Measurement
from outpace.verify import timing
from outpace.verify.case import Case
from outpace.workloads.training.plan import Plan

_START_UP_NOISE = 0.25


def measure(case: Case, plan: Plan, slowest_start_seconds: float) -> Measurement:
    pairs = case.pairs
    runs = case.real
    sides = [[(pair, pair.baseline) for pair in pairs], [(pair, pair.candidate) for pair in pairs]]
    before, after = (
        math.exp(np.mean([math.log(timing.update_seconds(*s)) for s in side])) for side in sides
    )
    startups = [
        [timing.startup_seconds(*s, plan.warmup) for s in side if not s[0].started_together]
        for side in sides
    ]
    starts = [float(np.median(seconds)) for seconds in startups]
    filled_caches = slowest_start_seconds > 2 * starts[1] + plan.warmup * (before + after)
    extra = max(0.0, (slowest_start_seconds if filled_caches else starts[1]) - starts[0])
    if extra < _START_UP_NOISE * starts[0]:
        extra = 0.0
    reserved = [max(timed.reserved_bytes for _, timed in side) for side in sides]
    return Measurement(
        pair_speedups=[timing.pair_speedup(pair) for pair in pairs],
        window_updates=plan.window,
        interleaved=all(pair.interleaved for pair in pairs),
        update_seconds=(before, after),
        startup_seconds=(starts[0], starts[1]),
        first_startup_seconds=slowest_start_seconds if filled_caches else None,
        peak_bytes=(
            max(p.baseline.peak_bytes for p in pairs),
            max(p.candidate.peak_bytes for p in pairs),
        ),
        reserved_bytes=(reserved[0], reserved[1]) if any(reserved) else None,
        tenants=sorted({tenant for side in sides for _, timed in side for tenant in timed.tenants}),
        phase_shares=(
            phase_shares(runs.baseline, plan.warmup),
            phase_shares(runs.candidate, plan.warmup),
        ),
        break_even_updates=math.ceil(extra / (before - after)) if after < before else None,
    )
