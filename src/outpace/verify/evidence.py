"""What the harness collects from a training job. The journal stores these, so fields are only ever added."""

import base64
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from outpace.verify.received import Received

Array = NDArray[np.float64]
Packed = str
"""Little-endian float64 values, in base64."""


def unpack(packed: Packed) -> Array:
    return np.frombuffer(base64.b64decode(packed), dtype="<f8")


class Record(BaseModel, ser_json_inf_nan="constants"):
    pass


class Row(NamedTuple):
    """One sample's tokens. Its last run of equal values may be padding, so it is digested both ways."""

    digest: str
    length: int
    last_value: int
    stripped_digest: str
    stripped_length: int


class Evaluation(Record):
    """One call without gradients."""

    shape: list[int]
    output: Packed
    training_mode: bool


class Save(Record):
    path: str
    values: int


class Batch(Record):
    """All that one rank gave the model, and saved, during one update."""

    calls: int = 0
    samples: int = 0
    tokens: int = 0
    evaluated: int = 0
    """Samples run without gradients."""
    inputs: list[Row] = []
    labels: list[Row] = []
    values: list[tuple[float, float, float]] = []
    """For samples that are not tokens: the norm and two projections of each."""
    evaluations: list[Evaluation] = []
    saves: list[Save] = []


class Clip(Record):
    kind: str
    limit: float
    norm: float | None


class Rule(Record):
    rule: str
    values: dict[str, list[float]]
    parameters: str
    """A digest of the shapes that it applies to."""
    shapes: list[str] = []
    """The shapes themselves, for a pipeline's stage."""


class Sample(Record):
    """An update's light fingerprint."""

    sampled_gradients: Packed
    sampled_weights: Packed


class Update(Sample):
    batch: Batch
    losses: list[float]
    clips: list[Clip]
    steps: list[Rule]
    gradients: dict[str, Packed]
    weights: dict[str, Packed]
    initial: dict[str, Packed]
    """Weights before their first step."""
    phases: dict[str, float]
    random_state: str | None = None
    flops: int | None = None


class Parameter(Record):
    shape: list[int]
    dtype: str
    trainable: bool
    quantised: bool = False


class Rank(Record):
    updates: list[Update]
    parameters: dict[str, Parameter]
    dropout: dict[str, float]
    first_step: int
    random_forward: bool
    random_backward: bool
    """The backward pass moves the random stream, which recomputation that restores its state does not."""
    autocast: list[str]
    tf32: bool
    schedule: dict[str, dict[str, bool | int | float | str]] = {}
    """The job's options for its `length`, its `evaluation` and its `saving`."""
    replaced_clocks: list[str] = []
    worker_batch_seconds: float | None = None
    queued_batches: int = 0
    """How many batches the loader's workers may get ahead."""
    state: dict[str, Packed] = {}
    """Running statistics and averaged weights, at the end."""
    formats: list[str] = []
    """Of gathered weights, reductions and sums. Each begins with a dtype."""
    attention_kernels: list[str] = []
    """Those that SDPA may choose from, on CUDA."""
    pipeline: list[int] = []
    """The ranks that hold the other stages of its model, and itself."""
    sharded: bool = False
    """It holds only a part of some parameter."""
    quantised: list[str] = []
    """The formats of its quantised weights, such as `4-bit nf4`."""
    steerable: bool = False
    """Its optimizers would step with seeded gradients, if they were given them."""
    sparse_shapes: list[str] = []
    """The shapes of the parameters whose gradients are sparse."""
    epilogue: Batch | None = None
    """What followed the last update, for a job that was watched to its end."""


class Machine(Record):
    device: str
    device_name: str
    ranks: int
    threads: int
    cores: int
    versions: dict[str, str]
    memory_bytes: int | None = None
    """An accelerator's."""
    gpus: list[str] = []
    """The UUIDs of those that the ranks compute on."""
    hardware: str = ""
    """Nodes, GPUs and how they are joined."""


class Audit(Record):
    ranks: list[Rank] = []
    """Empty when the run failed."""
    failure: str | None = None
    machine: Machine | None = None
    peak_bytes: int = 0
    sources: dict[str, bool] = {}
    """The project's modules that were imported, and whether each came from the workspace."""
    installed_elsewhere: list[str] = []
    """The project's packages that were imported from an installed copy."""
    peak_flops: float | None = None
    update_flops: int | None = None
    samples_by_process: list[list[Sample]] = []
    """For a pipeline, whose stages are joined in `ranks`."""

    @property
    def length(self) -> int:
        return min((len(rank.updates) for rank in self.ranks), default=0)

    @cached_property
    def _data_ranks(self) -> list[int]:
        """Under tensor parallelism several ranks work on the same samples, which count once."""
        first: dict[str, int] = {}
        for number, rank in enumerate(self.ranks):
            samples = (
                repr([(u.batch.inputs, u.batch.values) for u in rank.updates[:2]]) if rank.sharded else str(number)
            )
            first.setdefault(samples, number)
        return list(first.values())

    def batches(self, index: int) -> list[Batch]:
        return [self.ranks[number].updates[index].batch for number in self._data_ranks]

    def all_batches(self) -> list[Batch]:
        batches = [rank.updates[index].batch for index in range(self.length) for rank in self.ranks]
        return batches + [rank.epilogue for rank in self.ranks if rank.epilogue]

    def losses(self) -> Array:
        """Each update's loss: summed over micro-batches, averaged over ranks."""
        sums = [[sum(update.losses) for update in rank.updates[: self.length]] for rank in self.ranks]
        return np.asarray(np.mean(sums, axis=0))


class Turn(Record):
    updates: int
    seconds: float
    inside_seconds: float
    compiled: bool


class Timed(Record):
    """One side of a pair."""

    startup_seconds: float
    """From launch to the end of the warm-up."""
    turns: list[Turn]
    peak_bytes: int
    samples: list[list[Sample]]
    """By rank, then by update."""
    replaced_clocks: list[str] = []
    reserved_bytes: int = 0
    """The peak that an accelerator's allocator held, used or not."""
    place: str = ""
    tenants: list[str] = []
    """Other processes on its GPUs, when it started."""
    received: Received | None = None


class Pair(Record):
    baseline: Timed
    candidate: Timed
    candidate_first: bool
    interleaved: bool
    started_together: bool = False
    """The sides shared the machine while they started, so their start-up times mean nothing."""


class Rehearsal(Record):
    """A few updates with evaluation and saving brought forward, then a restart from what was saved."""

    early: Audit
    resumed: Audit | None = None


class Tests(Record):
    """Why the user's own tests failed on each side, if they did. The baseline's run only after a failure."""

    candidate_failure: str | None = None
    baseline_failure: str | None = None
