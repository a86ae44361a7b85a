"""Picks the records of a slice."""

from __future__ import annotations

import statistics


def pick(lengths: list[list[int]], records: int, how: str, block: int) -> list[int]:
    """Return the numbers of `records` records, in order. Each file has a list in `lengths`.

    A slice must not have more padding than the whole job, or removing it would seem to gain more.
    `how` is one of:

    - `blocks`: evenly spaced runs of `block` records, as the job's batches hold them.
    - `alike`: those nearest the median length, as the batches of a job that sorts hold them.
    - `longest`: evenly spaced records and the longest, which a cut input would change first.
    """
    total = min(map(len, lengths))
    if how == "alike":
        medians = [statistics.median(own) for own in lengths]

        def distance(row: int) -> float:
            return max(abs(own[row] - median) for own, median in zip(lengths, medians))

        return sorted(sorted(range(total), key=distance)[:records])
    if how == "longest":
        longest = {max(range(total), key=own.__getitem__) for own in lengths}
        return sorted(longest | {number * total // records for number in range(records)})
    block = min(block, records)
    blocks = -(-records // block)
    starts = [number * (total // block) // blocks * block for number in range(blocks)]
    return [start + row for start in starts for row in range(block)][:records]
