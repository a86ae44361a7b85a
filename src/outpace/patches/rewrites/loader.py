"""Batches are made in worker processes, ahead of their use, and copied to the device without a wait."""

import re
from collections.abc import Callable

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.diagnose.recording import LoaderSite
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at, calls_to, training_loops
from outpace.patches.source import Source, dotted, number

_WORKERS = 4
_THE_JOBS_DEVICE = re.compile(r"((self|args|cfg|config|opts?|model|accelerator)\.)?device")


def _loaders(source: Source, scene: Scene, wanted: Callable[[LoaderSite], bool], keyword: str) -> list[cst.Call]:
    """Those that leave the keyword out or write a constant for it. Any other value is a setting."""
    found = []
    for call in at(source, [site.place for site in scene.sites.loaders if wanted(site)], cst.Call):
        operation = source.operation(call)
        given = operation.keywords.get(keyword)
        fixed = given is None or number(given) is not None or dotted(given) == "False"
        if operation.name == "DataLoader" and len(operation.arguments) < 6 and fixed:
            found.append(call)
    return found


def _add_workers(source: Source, scene: Scene) -> Edits:
    """Each worker would repeat the whole of an iterable dataset."""
    workers = min(_WORKERS, max(1, scene.cores // scene.ranks))
    for call in _loaders(source, scene, lambda site: site.workers < workers and not site.iterable, "num_workers"):
        yield source.with_keyword(call, "num_workers", str(workers))


def _pin(source: Source, scene: Scene) -> Edits:
    loaders = _loaders(source, scene, lambda site: not site.pinned, "pin_memory")
    if scene.device in ("cpu", "mps") or not loaders:
        return
    yield from (source.with_keyword(call, "pin_memory", "True") for call in loaders)
    for loop in training_loops(source, scene)[-1:]:
        for call in [*calls_to(loop, "to"), *calls_to(loop, "cuda")]:
            operation = source.operation(call)
            # A copy to the host that does not wait would be read before it has arrived.
            to_device = operation.name == "cuda" or _THE_JOBS_DEVICE.fullmatch(dotted(operation.get(1, "device")))
            if to_device and len(call.args) < 2 and "non_blocking" not in operation.keywords:
                yield source.with_keyword(call, "non_blocking", "True")


LOADER_WORKERS = Rewrite(
    "loader_workers",
    "Prefetch batches in worker processes",
    _add_workers,
    # On CPU the workers take their cores from the model.
    lambda scene, share: 0.6 * (scene.phase_shares.get("data", 0.0) - 0.05 * (scene.device == "cpu")),
    mechanism="loader_workers",
    amounts=(0, _WORKERS),
)
PIN_MEMORY = Rewrite(
    "pin_memory",
    "Pin batches, and copy them without waiting",
    _pin,
    lambda scene, share: None,
    mechanism="pin_memory",
)
