"""The built-in rewrites. Each changes only code that the profile saw running, and leaves what it cannot read."""

import contextlib
import itertools
from collections.abc import Iterator

from outpace.diagnose.profile import Scene
from outpace.diagnose.recording import split
from outpace.job.patch import Edit, Patch, Texts, edited
from outpace.patches.rewrites import (
    activations,
    attention,
    chunked_loss,
    compiling,
    housekeeping,
    loader,
    logging_syncs,
    no_sync,
    norms,
    optimizer,
    recompute,
    repeats,
)
from outpace.patches.rewrites.rewrite import Rewrite
from outpace.patches.source import Source

REWRITES = (
    attention.SDPA,
    attention.FLEX_ATTENTION,
    norms.NATIVE_NORMS,
    activations.NATIVE_ACTIVATIONS,
    repeats.COMPUTE_ONCE,
    optimizer.FUSED_OPTIMIZER,
    compiling.COMPILE,
    compiling.COMPILE_BLOCKS,
    compiling.COMPILE_FUNCTION,
    recompute.NO_RECOMPUTE,
    no_sync.NO_SYNC,
    loader.LOADER_WORKERS,
    loader.PIN_MEMORY,
    logging_syncs.FEWER_SYNCS,
    chunked_loss.CHUNKED_LOSS,
    housekeeping.KEEP_CACHED_MEMORY,
    housekeeping.ALL_THREADS,
    housekeeping.NO_ANOMALY_DETECTION,
)
_LEAST_SAVING, _MOST_SAVING = 0.01, 0.8


def find(texts: Texts, scene: Scene) -> list[Patch]:
    """Those that apply to these files, and may save enough to be measured."""
    sources = {source.name: source for source in _parsed(texts, scene)}
    # An accelerator that waits for the host gains the launches of the kernels too, and not only their time.
    busy = 1.0 if scene.device == "cpu" else sum(scene.line_shares.values()) or 1.0
    patches = []
    for rewrite in REWRITES:
        edits = list(dict.fromkeys(edit for source in sources.values() for edit in _edits(rewrite, source, scene)))
        changed = {(e.file, line) for e in edits for line in _lines(sources[e.file], e)}
        share = sum(share for place, share in scene.line_shares.items() if split(place)[:2] in changed) / busy
        saving = rewrite.saving(scene, share)
        if edits and (saving is None or saving >= _LEAST_SAVING):
            gain = saving and 1 / (1 - min(saving, _MOST_SAVING))
            described = {
                key: getattr(rewrite, key) for key in Patch.model_fields if key != "edits" and hasattr(rewrite, key)
            }
            patches.append(Patch(**described, edits=edits, expected_gain=gain))
    return patches


def _parsed(texts: Texts, scene: Scene) -> Iterator[Source]:
    sites = scene.sites
    places = [*scene.active, *(site.place for site in sites.optimizers), *(site.place for site in sites.loaders)]
    for name in sorted(texts.keys() & {split(place)[0] for place in places}):
        with contextlib.suppress(ValueError):  # also text that is not UTF-8
            yield Source(name, texts[name].encode().decode())


def _edits(rewrite: Rewrite, source: Source, scene: Scene) -> list[Edit]:
    """None at all, where they would not fit together."""
    try:
        edits = list(rewrite.edits(source, scene))
        if edits:
            Source(source.name, edited({source.name: source.text}, edits)[source.name])
    except Exception:  # code that a rewrite cannot read is left alone, and never ends a run
        return []
    return [] if any(a.overlaps(b) for a, b in itertools.combinations(edits, 2)) else edits


def _lines(source: Source, edit: Edit) -> range:
    return range(source.line_at(edit.start), source.line_at(edit.end - 1) + 1)
