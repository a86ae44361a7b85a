"""Chooses the profile's findings that a run's changes have not dealt with."""

from outpace.diagnose.finding import Finding
from outpace.experience.catalogue import mechanisms
from outpace.journal.records import Change

_REMEDIES = {
    "allocator": ("keep_freed_memory",),
    "constant": ("cache_constants", "broadcast"),
    "copies": ("product_first", "broadcast"),
    "evaluation_gradients": ("evaluate_without_gradients",),
    "loader_stall": ("loader_workers", "whole_batches"),
    "logits": ("labelled_logits",),
    "padding": ("trim_padding", "padding_free", "pad_to_maximum"),
    "recompute": ("recompute", "no_recompute"),
    "repeated": ("compute_once",),
}
"""For each kind of finding, the rewrites and the mechanisms that deal with it."""


def remaining(findings: list[Finding], changes: list[Change], patched: set[str]) -> list[Finding]:
    """Return the findings with a gain or a fault, whose remedy is not among the changes.

    `patched` are the locations that the changes' patches replace.
    """
    known = mechanisms()

    def is_applied(remedy: str) -> bool:
        return any(
            change.name == remedy or (remedy in known and known[remedy].is_named(change.name))
            for change in changes
        )

    return [
        finding
        for finding in findings
        if (finding.wrong or finding.share or not changes)
        and finding.location not in patched
        and not any(map(is_applied, _REMEDIES.get(finding.kind, ())))
    ]
