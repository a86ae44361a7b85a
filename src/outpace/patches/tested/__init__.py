"""Rewrites that guess. Each guess is tried on the values of a real update before it is offered."""

import math

from outpace.debug_log import log
from outpace.diagnose.blocks import Tried, TryBlocks
from outpace.diagnose.missing import unless_it_fails
from outpace.diagnose.profile import Scene
from outpace.job.patch import Edit, Patch, Texts, edited, overlap
from outpace.patches.names import newly_undefined
from outpace.patches.rewrites import LEAST_SAVING, expected_gain, parsed
from outpace.patches.script import Script
from outpace.patches.tested import broadcasts, constants, loops, products
from outpace.patches.tested.proposal import Proposal, TestedRewrite

TESTED_REWRITES = (
    loops.BATCH_LOOPS,
    products.PRODUCT_FIRST,
    broadcasts.BROADCAST,
    constants.CACHE_CONSTANTS,
)


def find(texts: Texts, scene: Scene, try_blocks: TryBlocks, missing: list[str]) -> list[Patch]:
    """Return a patch for each rewrite that has versions which are equal and faster."""
    proposed: list[tuple[TestedRewrite, Proposal]] = []
    for source in parsed(texts, scene, []):
        script = Script(source)
        for rewrite in TESTED_REWRITES:
            with unless_it_fails(f"the rewrite `{rewrite.name}` in {source.name}", missing):
                found = rewrite.proposals(script, scene)
                proposed += [(rewrite, each) for each in found if each.can_be_tried]
    if not proposed:
        return []
    blocks = [proposal.block() for _, proposal in proposed]
    results = try_blocks(blocks)
    for block, tried in zip(blocks, results, strict=True):
        for version, result in zip(block.versions, tried, strict=True):
            log.debug("%s:%d, %s:\n%s", block.file, block.first, result, version.statements)
    patches = []
    for rewrite in TESTED_REWRITES:
        own = [(p, tried) for (r, p), tried in zip(proposed, results, strict=True) if r is rewrite]
        if patch := _fastest(rewrite, own, texts, scene):
            patches.append(patch)
    return patches


def _fastest(
    rewrite: TestedRewrite, results: list[tuple[Proposal, list[Tried]]], texts: Texts, scene: Scene
) -> Patch | None:
    """Return a patch of the versions that save most, without those that overlap a better one."""
    passed = []
    for proposal, tried in results:
        savings = [
            -math.inf if t.problem else t.saved_seconds / scene.update_seconds for t in tried
        ]
        if (most := max(savings)) > LEAST_SAVING:
            # Timings are noisy, so of the nearly fastest the first is taken, which is the simplest.
            number = next(n for n, saving in enumerate(savings) if saving >= most - abs(most) / 20)
            passed.append((most, proposal, proposal.versions[number]))
    edits: list[Edit] = []
    locations = []
    total = 0.0
    for saving, proposal, version in sorted(passed, key=lambda entry: -entry[0]):
        new = [*version.other_edits, *version.edits]
        name = proposal.script.source.name
        if overlap(new, edits) or set(version.edits) <= set(edits):
            continue
        if not newly_undefined(texts[name], edited(texts, [*edits, *new])[name]):
            edits += new
            locations += [at for at in scene.loops if proposal.covers(at)]
            total += saving
    if not edits:
        return None
    return Patch(
        name=rewrite.name,
        title=rewrite.title,
        edits=list(dict.fromkeys(edits)),
        expected_gain=expected_gain(total),
        locations=locations,
        is_a_guess=True,
    )
