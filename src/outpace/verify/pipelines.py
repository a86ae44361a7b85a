"""Joins the ranks that hold a pipeline's stages into one rank.

Any split into stages can then be compared with any other, and with an unsplit model.
"""

import re
from typing import TypeVar

from outpace.probe.models.shapes import digest
from outpace.verify.evidence import Audit, Batch, Rank, Rule, Sample, Update

Value = TypeVar("Value")

_STAGE = re.compile(r"stage(\d+)\.")


def joined(audit: Audit) -> Audit:
    """Return the audit with one rank for each pipeline, or unchanged if it has no pipeline."""
    groups = dict.fromkeys(tuple(rank.pipeline) for rank in audit.ranks)
    if not groups or not all(groups):
        return audit
    samples = [
        [Sample.model_validate(dict(update)) for update in rank.updates] for rank in audit.ranks
    ]
    ranks = [_rank([audit.ranks[number] for number in group]) for group in groups]
    return audit.model_copy(update={"ranks": ranks, "samples_by_process": samples})


def _rank(parts: list[Rank]) -> Rank:
    names = [_STAGE.sub("", name, 1) for part in parts for name in part.parameters]
    # Stages that restart their layer numbers keep their prefix, and match by order and shape.
    distinct = len(set(names)) == len(names)
    updates = [
        _update(list(same), distinct)
        for same in zip(*(part.updates for part in parts), strict=False)
    ]
    named = {
        key: _merged([getattr(part, key) for part in parts], distinct)
        for key in ("parameters", "dropout", "state")
    }
    flags = {
        key: any(getattr(part, key) for part in parts)
        for key in ("random_forward", "random_backward", "tf32")
    }
    formats = {
        key: sorted({name for part in parts for name in getattr(part, key)})
        for key in ("autocast", "formats", "quantised", "sparse_shapes")
    }
    epilogues = [part.epilogue for part in parts if part.epilogue]
    rest = {
        "updates": updates,
        "epilogue": _batch(epilogues) if epilogues else None,
        "pipeline": [],
    }
    return parts[0].model_copy(update=named | flags | formats | rest)


def _update(parts: list[Update], distinct: bool) -> Update:
    named = {
        key: _merged([getattr(part, key) for part in parts], distinct)
        for key in ("gradients", "weights", "initial")
    }
    rest = {
        "batch": _batch([part.batch for part in parts]),
        "losses": [loss for part in parts for loss in part.losses],
        "steps": _rules([rule for part in parts for rule in part.steps]),
    }
    return parts[0].model_copy(update=named | rest)


def _merged(tables: list[dict[str, Value]], distinct: bool) -> dict[str, Value]:
    def stage(entry: tuple[str, Value]) -> int:
        return int(found[1]) if (found := _STAGE.match(entry[0])) else 0

    entries = sorted((entry for table in tables for entry in table.items()), key=stage)
    return {_STAGE.sub("", name, 1) if distinct else name: value for name, value in entries}


def _batch(parts: list[Batch]) -> Batch:
    """Add up the stages' batches. Only the first records samples, and only the last evaluations."""
    return Batch.model_validate(
        {key: sum((getattr(p, key) for p in parts), empty) for key, empty in Batch()}
    )


def _rules(rules: list[Rule]) -> list[Rule]:
    alike: dict[str, list[Rule]] = {}
    for rule in rules:
        alike.setdefault(repr((rule.rule, rule.values)), []).append(rule)
    found = [
        Rule(
            rule=same[0].rule,
            values=same[0].values,
            elements=sum(rule.elements for rule in same),
            parameters=digest([s for rule in same for s in rule.shapes]),
        )
        for same in alike.values()
    ]
    return sorted(found, key=lambda rule: rule.parameters)
