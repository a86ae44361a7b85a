"""What `outpace.yaml` says of work that is not a training job judged update by update."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, model_validator

from outpace.verify.goals import Goal

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Entry = Annotated[str, Field(pattern=r"^.+\.py:[A-Za-z_][\w.]*$")]
"""A name in a Python file, written as `file.py:name`."""


class Section(BaseModel, extra="forbid", strict=True):
    """The keys of one kind of work."""

    python: str = ""
    """The job's interpreter. By default the first on the path that has torch."""


def _usual_objective(given: dict[str, Any]) -> Goal:
    if not (given.get("rate") or given.get("timestamps")):
        return "throughput"
    return next((goal for goal in given.get("limits", {}) if goal != "throughput"), "ttft")


class Serving(Section):
    requests: str
    """A JSON Lines file of request bodies."""
    concurrency: Annotated[int, Field(ge=1, le=4096)] = 8
    """The requests at once, where neither `rate` nor `timestamps` says when they arrive."""
    rate: Positive | None = None
    """The requests that arrive in a second, on average, whether or not the server keeps up."""
    timestamps: bool = False
    """Whether each request arrives at the time that its line gives. `rate` then scales those."""
    limits: dict[Goal, Positive] = {}
    """The lowest throughput in tokens a second, and the most seconds for ttft and tpot.

    ttft is the time to the first token, and tpot the time for each output token. Both are means,
    and `ttft_p99` or `tpot_p50` is a percentile of the requests.
    """
    objective: Goal = Field(default_factory=_usual_objective)
    """By default the throughput. Fixed arrivals cap that, so then the first limited latency."""
    draft_model: str = ""
    """A small model that the search may try for speculative decoding."""
    scorer: str = ""
    """The model that scores the answers, as transformers loads it.

    By default it is the one that the requests or the command name.
    """
    batch_invariant: bool = False
    matches_trainer: bool = False

    @property
    def is_scheduled(self) -> bool:
        """Whether requests arrive at their own times, and not as earlier ones are answered."""
        return bool(self.rate or self.timestamps)


class Function(Section):
    inputs: Entry
    sizes: list[Annotated[int, Field(ge=1)]] = []
    """The input sizes, of which the last is timed.

    By default they grow until a call takes about a second.
    """
    forward_only: bool = False


class Metric(Section):
    name: Annotated[str, Field(min_length=1)]
    maximize: bool = False
    margin: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """How much worse a score may be and still count as no worse.

    By default it is 1% of the baseline's score.
    """
    objective: Literal["score", "time", "updates"] = "score"
    target: Annotated[float, Field(allow_inf_nan=False)] | None = None
    run_seconds: Positive | None = None
    """The time after which each run is stopped."""
    seeds: Annotated[int, Field(ge=3, le=1000)] | None = None
    """The number of seeds for the final claim. By default, as many as make it clear."""
    evaluator: str = ""
    """A command that prints the score of what the job saved."""
    held_out: str = ""
    predictor: Entry | None = None
    """The function that gives the model, which Outpace scores on `held_out` in bits per byte."""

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
        """Return whether a score meets the target. Without a target, none does."""
        return self.target is not None and (
            value >= self.target if self.maximize else value <= self.target
        )
