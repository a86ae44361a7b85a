"""A profile, as people and patch authors read it. The journal stores it, so fields are only ever added."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from pydantic import BaseModel

from outpace.diagnose import hot_spots, paths, waste
from outpace.diagnose.finding import Finding, ranked
from outpace.diagnose.missing import unless_it_fails
from outpace.diagnose.recording import Operator, Recording, Sites

_MOST_ROWS, _MOST_FINDINGS = 12, 12


class Share(BaseModel):
    name: str
    share: float
    """Of an update's time, forward and backward."""
    place: str = ""
    """Where most of it is."""


class Microbenchmark(BaseModel):
    module: str
    inputs: list[str]
    calls: int
    """In one update."""
    forward_seconds: float
    backward_seconds: float


class Profile(BaseModel):
    update_seconds: float
    phase_shares: dict[str, float]
    findings: list[Finding] = []
    """Time that need not be spent, and faults."""
    hot_spots: list[Finding] = []
    """Work that is needed, but could be cheaper."""
    operators: list[Share] = []
    modules: list[Share] = []
    lines: list[Share]
    resident_bytes: dict[str, int] = {}
    peak_bytes: dict[str, int] = {}
    """Of live tensors, by phase."""
    missing: list[str] = []
    """A sentence for each instrument, detector or rewrite that failed."""
    timed_itself: bool = True
    """False where the update's time is that of the run's baseline, so that a report gives one figure."""

    def as_json(self) -> dict[str, object]:
        lists = {"findings": self.findings, "hot_spots": self.hot_spots}
        ceilings = {name: [{**f.model_dump(), "ceiling": f.ceiling} for f in found] for name, found in lists.items()}
        return self.model_dump(mode="json") | ceilings


class Scene(BaseModel):
    """What the job's code does when it runs, for whoever patches it."""

    device: str = "cpu"
    torch_version: tuple[int, int] = (2, 3)
    cores: int = 1
    ranks: int = 1
    micro_batches: int = 1
    phase_shares: dict[str, float] = {}
    active: list[str] = []
    """The places that ran."""
    line_shares: dict[str, float] = {}
    largest_bytes: dict[str, int] = {}
    repeated: list[str] = []
    """The places that compute a result again, and those that call them."""
    peak_bytes: int = 0
    reductions: int = 0
    recomputes: bool | None = None
    """Whether a backward pass ran forward code again."""
    sites: Sites = Sites()
    entry: str = ""
    """As `file.py:name`, where the work is a function."""


def profile_of(seen: Recording) -> Profile:
    missing = list(seen.missing)
    found = _detect([*waste.DETECTORS, *paths.DETECTORS], seen, missing)
    needed = _detect(hot_spots.DETECTORS, seen, missing)
    return Profile(
        update_seconds=seen.update_seconds,
        phase_shares=seen.phase_shares,
        findings=found[:_MOST_FINDINGS],
        hot_spots=[finding for finding in needed if finding.share >= waste.WORTH_SAYING],
        operators=_shares(seen, lambda operator: operator.name),
        modules=_shares(seen, lambda operator: operator.layer),
        lines=_shares(seen, lambda operator: operator.place),
        resident_bytes={name: size for name, size in seen.sites.resident_bytes.items() if size},
        peak_bytes=seen.dataflow.peak_bytes,
        missing=missing,
    )


def _detect(detectors: list[Callable[[Recording], waste.Found]], seen: Recording, missing: list[str]) -> list[Finding]:
    """Return the ranked findings of the detectors that do not fail."""
    found: list[Finding] = []
    for detector in detectors:
        with unless_it_fails(f"the profile's findings on {detector.__name__.replace('_', ' ')}", missing):
            found += list(detector(seen))
    for finding in found:
        if finding.place and not seen.is_own(finding.place):
            finding.advice += " If that line is a library's, look for an option that does this."
    return ranked(found)


def _shares(seen: Recording, name_of: Callable[[Operator], str]) -> list[Share]:
    groups: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for operator in seen.operators:
        groups[name_of(operator)][operator.place] += operator.seconds / seen.whole_seconds
    rows: Iterable[Share] = (
        Share(name=name, share=sum(places.values()), place=max(places, key=lambda place: places[place]))
        for name, places in groups.items()
        if name
    )
    return sorted((row for row in rows if row.share >= 0.005), key=lambda row: -row.share)[:_MOST_ROWS]
