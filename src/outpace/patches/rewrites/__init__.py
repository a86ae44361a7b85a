"""The built-in rewrites. Each changes only code that the profile saw running, and leaves what it cannot read."""

import itertools

import libcst as cst

from outpace.diagnose.missing import unless_it_fails
from outpace.diagnose.profile import Scene
from outpace.diagnose.recording import split
from outpace.job.patch import Edit, Patch, Texts, edited
from outpace.patches.names import newly_undefined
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


def find(texts: Texts, scene: Scene, missing: list[str] | None = None) -> list[Patch]:
    """Return those that apply to these files, and may save enough to be measured.

    A file or a rewrite that fails is left out, and a sentence about it is added to `missing`.
    """
    missing = [] if missing is None else missing
    sources = {source.name: source for source in _parsed(texts, scene, missing)}
    patches = []
    for rewrite in REWRITES:
        edits: list[Edit] = []
        for source in sources.values():
            with unless_it_fails(f"the rewrite `{rewrite.name}` in {source.name}", missing):
                edits += _edits(rewrite, source, scene)
        with unless_it_fails(f"the rewrite `{rewrite.name}`", missing):
            if edits and (patch := _if_worth_trying(rewrite, edits, sources, scene)):
                patches.append(patch)
    return patches


def _if_worth_trying(rewrite: Rewrite, edits: list[Edit], sources: dict[str, Source], scene: Scene) -> Patch | None:
    # An accelerator that waits for the host gains the launches of the kernels too, and not only their time.
    busy = 1.0 if scene.device == "cpu" else sum(scene.line_shares.values()) or 1.0
    changed = {(e.file, line) for e in edits for line in _lines(sources[e.file], e)}
    share = sum(share for place, share in scene.line_shares.items() if split(place)[:2] in changed) / busy
    saving = rewrite.saving(scene, share)
    if saving is not None and saving < _LEAST_SAVING:
        return None
    gain = saving and 1 / (1 - min(saving, _MOST_SAVING))
    described = {key: getattr(rewrite, key) for key in Patch.model_fields if key != "edits" and hasattr(rewrite, key)}
    return Patch(**described, edits=edits, expected_gain=gain)


def _parsed(texts: Texts, scene: Scene, missing: list[str]) -> list[Source]:
    sites = scene.sites
    places = [*scene.active, *(site.place for site in sites.optimizers), *(site.place for site in sites.loaders)]
    places += [site.place for site in sites.models]
    sources = []
    for name in sorted(texts.keys() & {split(place)[0] for place in places}):
        with unless_it_fails(f"the rewrites of {name}", missing):  # also text that is not UTF-8
            sources.append(Source(name, texts[name].encode().decode()))
    return sources


def _edits(rewrite: Rewrite, source: Source, scene: Scene) -> list[Edit]:
    """Return none at all where they overlap, or read a name before it is defined."""
    edits = list(dict.fromkeys(rewrite.edits(source, scene)))
    if not edits or any(a.overlaps(b) for a, b in itertools.combinations(edits, 2)):
        return []
    text = edited({source.name: source.text}, edits)[source.name]
    cst.parse_module(text.removeprefix("\ufeff"))
    return [] if newly_undefined(source.text, text) else edits


def _lines(source: Source, edit: Edit) -> range:
    return range(source.line_at(edit.start), source.line_at(edit.end - 1) + 1)
