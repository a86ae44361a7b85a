"""What the instruments of a profiling run saw on the first rank. A place is `file:line function`."""

import re
from collections import defaultdict
from functools import cached_property

from pydantic import BaseModel


def split(place: str) -> tuple[str, int, str]:
    rest, _, function = place.rpartition(" ")
    file, _, line = rest.rpartition(":")
    return file, int(line) if line.isdecimal() else 0, function


class Stay(BaseModel):
    """Time that the training thread spent at one place."""

    place: str
    phase: str
    in_torch: bool
    callers: str
    seconds: float
    own: str = ""
    """The job's own line that led there, where the place is in a library."""


class Thread(BaseModel):
    """Another thread, and how long it held the GIL."""

    name: str
    place: str
    seconds: float


class Stacks(BaseModel):
    stays: list[Stay] = []
    threads: list[Thread] = []
    compile_seconds: float = 0.0


class Operator(BaseModel):
    name: str
    place: str
    module: str
    backward: bool
    seconds: float
    module_class: str = ""

    @property
    def layer(self) -> str:
        """Its module, with the like ones of other blocks."""
        return re.sub(r"(?<!^model)\.\d+", ".*", self.module)


class Line(BaseModel):
    seconds: float
    repeated_seconds: float
    times: int
    callers: list[str]
    largest_bytes: int


class Wait(BaseModel):
    place: str
    kind: str
    count: int


class Format(BaseModel):
    module: str
    place: str
    dtype: str
    product: bool
    count: int


class ModelSite(BaseModel):
    """What the trained model is called, at a line that makes its optimizer."""

    place: str
    name: str
    blocks: str
    """The path of its list of like layers, if `compile()` acts on each."""
    more_blocks: list[str] = []
    """Other lists of the same layers, such as a ResNet's other stages."""
    called: bool = True
    """An update calls the model itself, and not only its parts or methods."""
    parts: list[str] = [""]
    """The outermost modules on which `compile()` acts, as code to follow the name. Empty text is the model."""
    methods: list[str] = []
    """Where its methods call its parts, while no module is running."""


class Dataflow(BaseModel):
    lines: dict[str, Line] = {}
    active: list[str] = []
    """Every place that was on the stack when an operator ran."""
    waits: list[Wait] = []
    formats: list[Format] = []
    recompute_share: float = 0.0
    peak_bytes: dict[str, int] = {}
    reductions: int = 0
    """Forward passes after which DDP reduces the gradients."""
    reduced_at: str = ""
    autocast: bool = False
    models: list[ModelSite] = []
    updates: int = 1
    """How many were followed. Only the waits that all of them had are listed."""


class OptimizerSite(BaseModel):
    place: str
    rule: str
    fused: bool
    fusable: bool = True
    """torch has a fused kernel for it: dense gradients, and real floating-point parameters on a supported device."""
    foreach: bool = False


class LoaderSite(BaseModel):
    place: str
    workers: int
    pinned: bool
    iterable: bool


class Compilation(BaseModel):
    place: str
    reason: str
    count: int


class Sites(BaseModel):
    optimizers: list[OptimizerSite] = []
    loaders: list[LoaderSite] = []
    models: list[ModelSite] = []
    lines: list[str] = []
    compile_calls: list[str] = []
    compiler_disabled: bool = False
    anomaly_detection: bool | None = None
    errors: dict[str, str] = {}
    """The probe's own, by the function of torch that it watched."""
    graphs: int = 0
    graph_breaks: list[Compilation] = []
    recompiles: list[Compilation] = []
    resident_bytes: dict[str, int] = {}


class Recording(BaseModel):
    on_cpu: bool = True
    update_seconds: float = 1.0
    micro_batches: int = 1
    cores: int = 1
    """Of one rank."""
    phase_shares: dict[str, float] = {}
    stacks: Stacks = Stacks()
    """Scaled to one update."""
    spied: bool = False
    """py-spy found the threads."""
    operators: list[Operator] = []
    dataflow: Dataflow = Dataflow()
    sites: Sites = Sites()
    warnings: list[str] = []
    own_files: list[str] = []
    """The job's sources. Any other place is probably in a library."""
    missing: list[str] = []
    """A sentence for each instrument that failed. Its part of the recording is empty."""

    def is_own(self, place: str) -> bool:
        return split(place)[0] in self.own_files

    @cached_property
    def is_labelled(self) -> bool:
        """Whether the operators have lines and modules. In a job that compiles, they do not."""
        return any(operator.place for operator in self.operators)

    @cached_property
    def whole_seconds(self) -> float:
        """The profiler slows small operators, so together they may take longer than an update does without it."""
        return max(self.update_seconds, sum(operator.seconds for operator in self.operators))

    @cached_property
    def line_shares(self) -> dict[str, float]:
        """With the backward pass of what each line computes."""
        shares: dict[str, float] = defaultdict(float)
        for operator in self.operators:
            shares[operator.place] += operator.seconds / self.whole_seconds
        return dict(shares)

    def on_the_host(self, share: float) -> float:
        """An accelerator works on while the host is busy, so only its idle time can be won."""
        return share if self.on_cpu else min(share, self.idle_share)

    @property
    def idle_share(self) -> float:
        """The share of an update in which no operator runs, or 0 where operators were not timed."""
        return 1 - sum(self.line_shares.values()) if self.operators else 0.0
