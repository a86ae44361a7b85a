"""Makes batches ahead of time in worker processes, and copies them to the device without a wait."""

import re
from collections.abc import Callable

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.diagnose.recording import LoaderSite
from outpace.patches.rewrites.rewrite import Edits, Rewrite, at, calls_to, helper, training_loops
from outpace.patches.source import Source, dotted, number

_WORKERS = 4
_THE_JOBS_DEVICE = re.compile(r"((self|args|cfg|config|opts?|model|accelerator)\.)?device")


def _loaders(
    source: Source, scene: Scene, wanted: Callable[[LoaderSite], bool], keyword: str
) -> list[cst.Call]:
    """Return the wanted DataLoader calls that leave the keyword out or pass a constant for it.

    Any other value is a setting.
    """
    found = []
    locations = [site.location for site in scene.sites.loaders if wanted(site)]
    for call in at(source, locations, cst.Call):
        operation = source.operation(call)
        given = operation.keywords.get(keyword)
        fixed = given is None or number(given) is not None or dotted(given) == "False"
        if operation.name == "DataLoader" and len(operation.arguments) < 6 and fixed:
            found.append(call)
    return found


def _add_workers(source: Source, scene: Scene) -> Edits:
    """Give each loader more workers, unless its dataset is iterable.

    Each worker would repeat the whole of an iterable dataset.
    """
    workers = min(_WORKERS, max(1, scene.cores // scene.ranks))
    loaders = _loaders(
        source, scene, lambda site: site.workers < workers and not site.iterable, "num_workers"
    )
    for call in loaders:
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
            to_device = operation.name == "cuda" or _THE_JOBS_DEVICE.fullmatch(
                dotted(operation.get(1, "device"))
            )
            if to_device and len(call.args) < 2 and "non_blocking" not in operation.keywords:
                yield source.with_keyword(call, "non_blocking", "True")


LOADER_WORKERS = Rewrite(
    "loader_workers",
    "Prefetch batches in worker processes",
    _add_workers,
    # On CPU the workers take their cores from the model.
    lambda scene, share: (
        0.6 * (scene.phase_shares.get("data", 0.0) - (0.05 if scene.device == "cpu" else 0.0))
    ),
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

_WHOLE_BATCHES = '''
class WholeBatches:
    """Fetches a batch of a dataset with one index, and not sample by sample."""

    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return len(self.samples)

    def __getattr__(self, name):
        return getattr(vars(self).get("samples"), name)

    def __getitem__(self, row):
        return self.samples[row]

    def __getitems__(self, rows):
        return self.samples[rows]
'''


def _whole_batches(source: Source, scene: Scene) -> Edits:
    calls = _loaders(source, scene, lambda site: site.takes_a_list, "collate_fn")
    if calls and source.is_free("WholeBatches") and ".dataset." not in source.text:
        convert, imports = source.spell("torch.utils.data.default_convert")
        yield from (*imports, helper(source, calls[0], _WHOLE_BATCHES))
        for call in calls:
            dataset = source.operation(call).get(0, "dataset") or call.args[0].value
            yield source.replace(dataset, f"WholeBatches({source.code(dataset)})")
            yield source.with_keyword(call, "collate_fn", convert)


WHOLE_BATCHES = Rewrite(
    "whole_batches",
    "Fetch each batch with one index",
    _whole_batches,
    lambda scene, share: 0.7 * scene.phase_shares.get("data", 0.0),
    is_a_guess=True,
)
