"""What one launch of an inference script is to do, and which part of a long job it runs."""

from pathlib import PurePath

from pydantic import BaseModel

from outpace.units import count
from outpace.verify.inference.evidence import Generation, Script


class Slice(BaseModel):
    """The part of the job that every launch runs. With no field set, that is the whole job."""

    files: list[str] = []
    """The data files of which the job gets only some records."""
    records: int = 0
    all_records: int = 0
    """Without `files`, each list, array or table of this length is cut to `records`."""
    loader_samples: int = 0
    """The number of samples after which a DataLoader ends."""
    calls: int = 0
    """The number of model calls after which the baseline is stopped."""
    larger_batch: int = 0
    """The whole job's batch size, if the slice has fewer samples."""

    @property
    def described(self) -> str:
        parts = []
        if self.files:
            names = " and ".join(PurePath(name).name for name in self.files)
            parts.append(f"on {self.records:,} of the {self.all_records:,} records of {names}")
        elif self.records:
            parts.append(f"on the first {self.records:,} of its {self.all_records:,} items")
        if self.loader_samples:
            parts.append(f"on the first {count(self.loader_samples, 'sample')} of its DataLoader")
        if self.calls:
            parts.append(f"as far as the baseline's first {count(self.calls, 'model call')}")
        if self.larger_batch:
            parts.append(f"which is less than one of its batches of {self.larger_batch:,}")
        return f"it ran {', '.join(parts)}" if parts else ""


class Coverage(BaseModel):
    """What a stopped baseline did. A candidate is stopped once it has done as much."""

    keys: list[str]
    rows: int
    steps: int

    @classmethod
    def of(cls, baseline: Script) -> "Coverage":
        keys = {each.key for each in baseline.samples} | {g.key for g in baseline.generations}
        return cls(keys=sorted(keys), rows=baseline.rows, steps=baseline.steps)


class Plan(BaseModel):
    audit: bool = False
    describe: bool = False
    """Whether to report the job's options at its first model call, and end it there."""
    perturbation: float = 0.0
    """The relative error to put on the weights. It also slows the job's clocks."""
    generations: list[Generation] = []
    """The generations whose tokens the job is made to choose."""
    near_tie: float = 0.0
    """The gap in log-probability up to which a lone choice is made the baseline's."""
    most_seconds: float | None = None
    """How long after its first model call the job is stopped."""
    stops_inside_a_call: bool = False
    """Whether a call that is still running after twice `most_seconds` is not waited for."""
    most_calls: int | None = None
    coverage: Coverage | None = None
    most_rows: int | None = None
    """The number of samples after which an audit is stopped."""
    loader_samples: int = 0
    sequence_length: int = 0
    sequence_items: int = 0
    replaced_files: dict[str, str] = {}
    """The file that the job gets in place of each of these. The supervisor writes them."""
