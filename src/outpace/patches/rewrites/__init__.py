"""The built-in rewrites.

Each changes only code that the profile saw running, and leaves alone what it cannot analyse.
"""

import itertools

import libcst as cst

from outpace.debug_log import log
from outpace.diagnose.missing import unless_it_fails
from outpace.diagnose.profile import Scene
from outpace.diagnose.recording import split
from outpace.job.patch import Edit, Patch, Texts, edited
from outpace.patches.names import newly_undefined
from outpace.patches.rewrites import (
    activations,
    attention,
    averages,
    bf16_products,
    callers_logits,
    chunked_loss,
    compiling,
    dropout,
    evaluation,
    housekeeping,
    labelled_logits,
    library_options,
    loader,
    logging_syncs,
    lower_precision,
    no_sync,
    norms,
    optimizer,
    padding,
    pointwise,
    recompute,
    repeats,
    unread_logits,
    updates,
)
from outpace.patches.rewrites.rewrite import Rewrite
from outpace.patches.source import Source

REWRITES = (
    attention.SDPA,
    attention.FLEX_ATTENTION,
    norms.NATIVE_NORMS,
    activations.NATIVE_ACTIVATIONS,
    repeats.COMPUTE_ONCE,
    padding.TRIM_PADDING,
    padding.PACK_ROWS,
    padding.TRIM_BATCHES,
    labelled_logits.LABELLED_LOGITS,
    unread_logits.UNREAD_LOGITS_LABELLED,
    callers_logits.CALLERS_LOGITS_LABELLED,
    pointwise.POINTWISE_AS_LINEAR,
    averages.FOREACH_AVERAGE,
    updates.FOREACH_UPDATE,
    dropout.CHEAP_DROPOUT,
    evaluation.EVALUATE_WITHOUT_GRADIENTS,
    evaluation.LARGER_EVALUATION_BATCHES,
    library_options.CHANNELS_LAST,
    library_options.LIBRARY_ATTENTION,
    library_options.LIBRARY_EXPERTS,
    library_options.LIGER,
    lower_precision.AUTOCAST,
    lower_precision.TF32,
    bf16_products.BF16_PRODUCTS,
    optimizer.FUSED_OPTIMIZER,
    compiling.COMPILE,
    compiling.COMPILE_BLOCKS,
    compiling.CUDA_GRAPHS,
    compiling.COMPILE_FUNCTION,
    compiling.COMPILE_HOT_FUNCTION,
    recompute.NO_RECOMPUTE,
    no_sync.NO_SYNC,
    loader.WHOLE_BATCHES,
    loader.LOADER_WORKERS,
    loader.PIN_MEMORY,
    logging_syncs.FEWER_SYNCS,
    chunked_loss.CHUNKED_LOSS,
    unread_logits.UNREAD_LOGITS_CHUNKED,
    housekeeping.KEEP_CACHED_MEMORY,
    housekeeping.ALL_THREADS,
    housekeeping.NO_ANOMALY_DETECTION,
    housekeeping.NO_ARGUMENT_CHECKS,
)
LEAST_SAVING = 0.01
_MOST_SAVING = 0.8


def find(texts: Texts, scene: Scene, missing: list[str] | None = None) -> list[Patch]:
    """Return a patch for each rewrite that applies here and may save enough to be measured.

    A file or a rewrite that fails is left out, and a sentence about it is added to `missing`.
    """
    missing = [] if missing is None else missing
    sources = {source.name: source for source in parsed(texts, scene, missing)}
    patches = []
    for rewrite in REWRITES:
        edits: list[Edit] = []
        for source in sources.values():
            with unless_it_fails(f"the rewrite `{rewrite.name}` in {source.name}", missing):
                edits += _edits(rewrite, source, scene)
        if not edits:
            log.debug("rewrite %s found nothing to change in %s", rewrite.name, list(sources))
            continue
        with unless_it_fails(f"the rewrite `{rewrite.name}`", missing):
            if not rewrite.applies(sources.values(), scene):
                log.debug("rewrite %s is not offered: another file rules it out", rewrite.name)
            elif patch := _if_worth_trying(rewrite, edits, sources, scene):
                patches.append(patch)
    return patches


def _if_worth_trying(
    rewrite: Rewrite, edits: list[Edit], sources: dict[str, Source], scene: Scene
) -> Patch | None:
    # Where an accelerator waits for the host, removing kernels saves their launches as well as
    # their own time. So the share is taken of the time in which the device is busy.
    busy = 1.0 if scene.device == "cpu" else sum(scene.line_shares.values()) or 1.0
    changed = {(e.file, line) for e in edits for line in _lines(sources[e.file], e)}
    shares = [
        share for location, share in scene.line_shares.items() if split(location)[:2] in changed
    ]
    saving = rewrite.saving(scene, sum(shares) / busy)
    if saving is not None and saving < LEAST_SAVING:
        log.debug("rewrite %s is not offered: it may save only %.1f%%", rewrite.name, 100 * saving)
        return None
    described = {
        key: getattr(rewrite, key)
        for key in Patch.model_fields
        if key != "edits" and hasattr(rewrite, key)
    }
    return Patch(**described, edits=edits, expected_gain=saving and expected_gain(saving))


def expected_gain(saving: float) -> float:
    return 1 / (1 - min(saving, _MOST_SAVING))


def parsed(texts: Texts, scene: Scene, missing: list[str]) -> list[Source]:
    sites = scene.sites
    locations = [
        *scene.active,
        *(site.location for site in sites.optimizers),
        *(site.location for site in sites.loaders),
    ]
    locations += [site.location for site in sites.models]
    sources = []
    for name in sorted(texts.keys() & {split(location)[0] for location in locations}):
        with unless_it_fails(f"the rewrites of {name}", missing):  # also text that is not UTF-8
            sources.append(Source(name, texts[name].encode().decode()))
    return sources


def _edits(rewrite: Rewrite, source: Source, scene: Scene) -> list[Edit]:
    """Return the rewrite's edits, or none if they overlap or read a name before it is defined."""
    edits = list(dict.fromkeys(rewrite.edits(source, scene)))
    if not edits:
        return []
    if any(a.overlaps(b) for a, b in itertools.combinations(edits, 2)):
        log.debug("rewrite %s is not offered in %s: its edits overlap", rewrite.name, source.name)
        return []
    text = edited({source.name: source.text}, edits)[source.name]
    cst.parse_module(text.removeprefix("\ufeff"))
    if undefined := newly_undefined(source.text, text):
        log.debug(
            "rewrite %s is not offered in %s: it would leave %s undefined",
            rewrite.name,
            source.name,
            undefined,
        )
        return []
    return edits


def _lines(source: Source, edit: Edit) -> range:
    return range(source.line_at(edit.start), source.line_at(edit.end - 1) + 1)
