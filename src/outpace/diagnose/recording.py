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


class OptimizerSite(BaseModel):
    place: str
    rule: str
    fused: bool


class LoaderSite(BaseModel):
    place: str
    workers: int
    pinned: bool
    iterable: bool


class ModelSite(BaseModel):
    """What the trained model is called, at a line that makes its optimizer."""

    place: str
    name: str
    blocks: str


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
    graphs: int = 0
    graph_breaks: list[Compilation] = []
    recompiles: list[Compilation] = []
    resident_bytes: dict[str, int] = {}


class Recording(BaseModel):
    on_cpu: bool = True
    update_seconds: float = 1.0
    micro_batches: int = 1
    phase_shares: dict[str, float] = {}
    stacks: Stacks = Stacks()
    """Scaled to one update."""
    spied: bool = False
    """py-spy found the threads."""
    operators: list[Operator] = []
    dataflow: Dataflow = Dataflow()
    sites: Sites = Sites()
    warnings: list[str] = []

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
        return share if self.on_cpu else min(share, 1 - sum(self.line_shares.values()))
