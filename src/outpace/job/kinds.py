"""What `outpace.yaml` says of work that is not a training job judged update by update."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

Kind = Literal["training", "serving", "function", "metric"]
Goal = Literal["throughput", "ttft", "tpot"]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Entry = Annotated[str, Field(pattern=r"^.+\.py:[A-Za-z_][\w.]*$")]
"""As `file.py:name`."""


class _Strict(BaseModel, extra="forbid", strict=True):
    python: str = ""
    """The job's interpreter. By default the first on the path that has torch."""


class Serving(_Strict):
    requests: str
    """A JSON Lines file of request bodies."""
    concurrency: Annotated[int, Field(ge=1, le=4096)] = 8
    objective: Goal = "throughput"
    limits: dict[Goal, Positive] = {}
    """The least tokens a second, and the most seconds to the first token or for each."""
    scorer: str = ""
    """The model, as transformers loads it. By default the one that the requests or the command name."""
    batch_invariant: bool = False
    matches_trainer: bool = False


class Function(_Strict):
    inputs: Entry
    sizes: list[Annotated[int, Field(ge=1)]] = []
    """By default, ever larger ones until a call takes about a second. The last is timed."""
    forward_only: bool = False


class Metric(_Strict):
    name: Annotated[str, Field(min_length=1)]
    maximize: bool = False
    margin: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """How much worse still counts as no worse. By default 1% of the baseline's score."""
    objective: Literal["score", "time", "updates"] = "score"
    target: Annotated[float, Field(allow_inf_nan=False)] | None = None
    run_seconds: Positive | None = None
    """Each run is stopped after this long."""
    seeds: Annotated[int, Field(ge=3, le=1000)] | None = None
    """A fixed number for the final claim. By default, as many as make it clear."""
    evaluator: str = ""
    """A command that prints the score of what the job saved."""
    held_out: str = ""
    predictor: Entry | None = None
    """With `held_out`: gives the model that Outpace scores in bits per byte."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.held_out) != bool(self.predictor) or (self.held_out and self.evaluator):
            raise ValueError("takes either an `evaluator`, or `held_out` with a `predictor`")
        if self.held_out and self.maximize:
            raise ValueError("cannot `maximize` bits per byte")
        return self

    @property
    def is_evaluated(self) -> bool:
        return bool(self.evaluator or self.held_out)

    def reaches(self, value: float) -> bool:
        return self.target is not None and (value >= self.target if self.maximize else value <= self.target)
