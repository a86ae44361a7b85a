"""Private. The built-in rewrites of inference scripts, chosen by how their models are called."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from outpace.diagnose.missing import unless_it_fails
from outpace.diagnose.recording import split
from outpace.job.patch import Edit, Patch, Texts
from outpace.patches.inference import batching, inserting, last_logits
from outpace.patches.rewrites import expected_gain
from outpace.patches.source import Source
from outpace.verify.inference.evidence import Caller, Script, Site
from outpace.verify.verdict import Level

_LEAST_SHARE = 0.05
_LEAST_PADDING = 0.08
_FEWEST_CALLS = 4


@dataclass(frozen=True)
class _Calls:
    """The calls of one model from one function, and the files that may change."""

    sites: list[Site]
    script: Script
    sources: dict[str, Source]

    @cached_property
    def site(self) -> Site:
        """The sites taken together."""
        counts = ("calls", "rows", "seconds", "steps", "fed_again", "tokens", "padded")
        sums = {name: sum(getattr(site, name) for site in self.sites) for name in counts}
        return max(self.sites, key=lambda site: site.seconds).model_copy(update=sums)

    @property
    def on_cpu(self) -> bool:
        return self.script.machine is None or self.script.machine.device == "cpu"

    @property
    def callers(self) -> Iterator[tuple[Source, Caller]]:
        for caller in self.site.callers:
            if source := self.sources.get(split(caller.location)[0]):
                yield source, caller

    def prepared(self, helper: str) -> list[Edit] | None:
        found = (inserting.prepared(source, caller, helper) for source, caller in self.callers)
        return next(filter(None, found), None)


@dataclass(frozen=True)
class _Rewrite:
    name: str
    """Journals and experience hold it, so it never changes."""
    title: str
    saving: Callable[[Site, _Calls], float]
    """A model-written estimate of the share of the calls' time saved. 0 where it does not apply."""
    edits: str | Callable[[_Calls], list[Edit] | None]
    """The name of a helper to call on the model, or a function that gives the edits."""
    mechanism: str | None = None
    group: str | None = None
    slow_start: bool = False
    level: Level = "rounding"
    changes_padding: bool = False
    """Whether outputs at padded positions change, which only the job's results can clear."""


def _batched(calls: _Calls) -> list[Edit] | None:
    method = calls.site.method
    together = "generate_together" if method == "generate" else "run_by_length"
    for source, caller in calls.callers:
        every = [each for site in calls.sites for each in site.callers]
        invocations = sum(c.invocations for c in every if _same_function(c, caller))
        lines = source.lines_at(each.location for each in every if _same_function(each, caller))
        if calls.site.calls >= _FEWEST_CALLS * invocations and (
            edits := batching.edits(source, caller, lines, method, together)
        ):
            return edits
    return None


def _same_function(first: Caller, second: Caller) -> bool:
    return split(first.location)[::2] == split(second.location)[::2]


def _is_a_plain_call(site: Site) -> bool:
    return site.method == "forward" and not (site.steps or site.has_hooks or site.is_compiled)


def _padding(site: Site) -> float:
    return site.padded / max(1, site.tokens)


def _saving_by_batching(site: Site, calls: _Calls) -> float:
    rows = site.rows / site.calls
    if site.method == "generate":
        return 0.7 if rows == 1 and not site.samples else 0.0
    if not _is_a_plain_call(site):
        return 0.0
    return max(0.6 / rows**0.5 if rows < 8 else 0.0, _padding(site))


def _feeds_again(site: Site) -> bool:
    return site.fed_again > site.calls / 2 and not site.is_compiled


def _attends_plainly(calls: _Calls) -> bool:
    """Return whether the job's own attention is fused, and takes no rotary positions."""
    text = "".join(source.text for source in calls.sources.values())
    return "scaled_dot_product_attention" in text and not re.search(r"(?i)rotary|\brope", text)


def _takes_a_cache(site: Site) -> bool:
    return "use_cache" in site.accepts


def _own_cache(site: Site) -> bool:
    return _feeds_again(site) and not _takes_a_cache(site) and len(site.given) == 1


def _last_logits(calls: _Calls) -> list[Edit] | None:
    return next((last_logits.edits(source, caller) for source, caller in calls.callers), None)


def _is_float32(calls: _Calls) -> bool:
    return all(entry.startswith(("float32", "tf32")) for entry in calls.script.formats)


# A later rewrite wraps an earlier one, so the compiler sees only the model.
REWRITES = (
    _Rewrite(
        "no_gradients",
        "Stop recording gradients",
        lambda site, _: 0.1 * site.has_gradients,
        "drop_gradients",
    ),
    _Rewrite(
        "library_attention",
        "Use the model's fused attention",
        lambda site, _: 0.1 * site.may_use_sdpa,
        "use_fused_attention",
        mechanism="fused_attention",
    ),
    _Rewrite(
        "onednn_linear",
        "Run the linear layers with oneDNN",
        lambda site, calls: (
            0.25
            * (site.may_use_onednn and calls.on_cpu and _is_float32(calls))
            * (not (site.is_compiled or site.has_batch_norms))
        ),
        "multiply_with_onednn",
    ),
    _Rewrite(
        "channels_last",
        "Store the convolutions' weights channels-last",
        lambda site, _: 0.2 * site.convolves,
        "use_channels_last",
        mechanism="channels_last",
    ),
    _Rewrite(
        "fold_batch_norms",
        "Fold each batch norm into the convolution before it",
        lambda site, _: 0.15 * (site.has_batch_norms and _is_a_plain_call(site)),
        "fold_batch_norms",
        group="graph",
    ),
    _Rewrite(
        "compile",
        "Compile the model",
        # Compiling takes about a minute.
        lambda site, _: 0.15 * (site.seconds > 60 and not site.is_compiled),
        "compile_forward",
        mechanism="compile",
        group="graph",
        slow_start=True,
    ),
    _Rewrite(
        "autocast",
        "Compute in bfloat16",
        lambda site, calls: (0.1 if calls.on_cpu else 0.6) * _is_float32(calls),
        "compute_in_bfloat16",
        mechanism="half_precision",
        group="format",
        level="precision",
    ),
    _Rewrite(
        "tf32",
        "Multiply matrices in TF32",
        lambda site, calls: (
            0.4
            * (
                not calls.on_cpu
                and _is_float32(calls)
                and "tf32 matmul" not in calls.script.formats
            )
        ),
        "multiply_in_tf32",
        mechanism="tf32",
        group="format",
        level="precision",
    ),
    _Rewrite(
        "generate_with_cache",
        "Keep keys and values in `generate`",
        lambda site, _: 0.6 * (site.method == "generate" and not site.caches),
        "always_cache",
    ),
    _Rewrite(
        "static_cache",
        "Allocate the KV cache once",
        lambda site, calls: (
            (0.06 if calls.on_cpu else 0.4)
            * (site.method == "generate" and site.may_use_static_cache and site.caches)
        ),
        "use_static_cache",
    ),
    _Rewrite(
        "last_logits",
        "Compute logits for the last position only",
        lambda site, _: (
            0.2
            * (site.method == "forward" and "logits_to_keep" in set(site.accepts) - set(site.given))
        ),
        _last_logits,
    ),
    _Rewrite(
        "kv_cache",
        "Keep keys and values from one token to the next",
        lambda site, calls: 0.7 * (_own_cache(site) and _attends_plainly(calls)),
        "cache_keys_and_values",
        group="cache",
    ),
    _Rewrite(
        "cached_projections",
        "Keep the linear layers' outputs from one token to the next",
        lambda site, calls: (0.3 if _attends_plainly(calls) else 0.5) * _own_cache(site),
        "cache_projections",
        group="cache",
    ),
    _Rewrite(
        "library_kv_cache",
        "Pass the model's KV cache from one token to the next",
        lambda site, _: 0.7 * (_feeds_again(site) and _takes_a_cache(site)),
        "reuse_past_keys_and_values",
        group="cache",
    ),
    _Rewrite(
        "skip_padding",
        "Sort each batch by length, and leave out its padding",
        lambda site, _: (
            _padding(site) * (_is_a_plain_call(site) and _padding(site) > _LEAST_PADDING)
        ),
        "skip_padding",
        group="batching",
        changes_padding=True,
    ),
    _Rewrite(
        "batch_loop",
        "Run the loop's model calls in batches, sorted by length",
        _saving_by_batching,
        _batched,
        group="batching",
        changes_padding=True,
    ),
)


def find(texts: Texts, script: Script, missing: list[str]) -> list[Patch]:
    """Return a patch for each rewrite that fits the baseline's audit.

    A file or a rewrite that fails is left out, and a sentence about it is added to `missing`.
    """
    sources = {}
    for name, text in texts.items():
        with unless_it_fails(f"the rewrites of {name}", missing):
            sources[name] = Source(name, text)
    grouped: dict[tuple[str, ...], list[Site]] = {}
    for site in script.sites:
        for caller in site.callers[:1]:
            file, _, function = split(caller.location)
            grouped.setdefault((site.method, file, function, caller.model), []).append(site)
    every = [_Calls(sites, script, sources) for sites in grouped.values()]
    patches: list[Patch] = []
    for rewrite in REWRITES:
        with unless_it_fails(f"the rewrite `{rewrite.name}`", missing):
            patches += _patch(rewrite, every, script)
    return patches


def _patch(rewrite: _Rewrite, every: list[_Calls], script: Script) -> Iterator[Patch]:
    edits: list[Edit] = []
    saving = 0.0
    is_a_guess = False
    for calls in sorted(every, key=lambda calls: -calls.site.seconds):
        share = calls.site.seconds / script.seconds
        own_saving = rewrite.saving(calls.site, calls)
        if share < _LEAST_SHARE or own_saving < _LEAST_SHARE:
            continue
        how = rewrite.edits
        own = calls.prepared(how) if isinstance(how, str) else how(calls)
        if own and not any(new.overlaps(old) for new in own for old in edits):
            edits += [edit for edit in own if edit not in edits]
            saving += share * own_saving
            is_a_guess |= rewrite.changes_padding and bool(calls.site.padded)
    if edits:
        fields = ("name", "title", "mechanism", "group", "slow_start", "level")
        yield Patch(
            **{name: getattr(rewrite, name) for name in fields},
            edits=edits,
            expected_gain=expected_gain(saving),
            is_a_guess=is_a_guess and script.was_stopped,
        )
