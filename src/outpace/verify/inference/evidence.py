"""What the harness collects from an inference script. Journals store it: only add fields."""

from outpace.verify.evidence import Machine, Packed, Record

Form = tuple[int, Packed]
"""The number of values in a part of an output, and their fingerprint: the norm comes first."""


class Sample(Record):
    """One row of one call of a model."""

    key: str
    """A digest of its tokens without padding, or empty if the model takes no tokens."""
    outputs: dict[str, list[Form]]
    """The forms of each output, the fullest first."""
    is_a_prompt: bool = False
    """Whether the job generated from it. The generation is then the evidence."""


class Generation(Record):
    key: str
    floats: list[float] = []
    """A fingerprint of its other input, such as an image or audio."""
    tokens: list[int]
    distributions: Packed = ""
    """For each token, a fingerprint of the roots of the probabilities that it was chosen by.

    Each ends with the least root that truncation kept. A beam search has none.
    """
    is_sampled: bool = False
    is_lone: bool = False
    """Whether it is a single greedy choice, such as of a class, which only settles a tie."""
    has_ended: bool = False
    """Whether its last token is an end token."""
    is_cut: bool = False
    """Whether the job was stopped during it."""
    follows: int | None = None
    """The index of the baseline's generation whose tokens it was made to choose."""
    forced: list[int] = []
    """The steps at which it would have chosen another token."""
    widest_gap: float = 0.0
    """At those steps, the most by which it preferred its own token, in log-probability."""

    def to_follow(self) -> "Generation":
        """Return what another run needs of it. Without distributions no token may be forced."""
        tokens = self.tokens if self.distributions else []
        return self.model_copy(update={"tokens": tokens, "distributions": ""})


class StoredArray(Record):
    shape: list[int]
    dtype: str
    values: Packed = ""
    """For floats, a fingerprint of each row, or of each block of rows."""
    digest: str = ""
    """For anything else."""


class File(Record):
    digest: str
    text: str | None = None
    """The text, or for a binary file all that is not an array. None if it cannot be read."""
    arrays: dict[str, StoredArray] = {}
    is_truncated: bool = False


class Caller(Record):
    """A line of the job's own that is on the stack of a model call."""

    location: str
    model: str
    """An expression that gives the model there, or empty."""
    invocations: int
    """How many separate runs of that line's function made the calls."""


class Site(Record):
    """The calls of one model from one stack."""

    method: str
    callers: list[Caller]
    """Innermost first."""
    calls: int
    rows: int
    seconds: float
    steps: int = 0
    """The calls that fed a chosen token back."""
    fed_again: int = 0
    """The steps that were also given the earlier tokens."""
    tokens: int = 0
    padded: int = 0
    is_sorted: bool = False
    """Whether the rows of its batches come in order of length."""
    accepts: list[str] = []
    given: list[str] = []
    has_gradients: bool = False
    has_hooks: bool = False
    is_compiled: bool = False
    convolves: bool = False
    has_batch_norms: bool = False
    may_use_onednn: bool = False
    may_use_sdpa: bool = False
    samples: bool = False
    caches: bool = True
    may_use_static_cache: bool = False


class Script(Record):
    """One run of the script. A timed run has no samples, generations or sites."""

    failure: str | None = None
    seconds: float = 0.0
    startup_seconds: float = 0.0
    """The time until the first call of a model."""
    peak_bytes: int = 0
    place: str = ""
    calls: int = 0
    rows: int = 0
    steps: int = 0
    loader_length: int = 0
    """The number of samples of the DataLoader that it read last, if that does not shuffle."""
    longest_sequence: int = 0
    """The length of the longest list, array or table that the job held when it was stopped."""
    was_stopped: bool = False
    unfinished_rows: int = 0
    """The samples of the call inside which it was stopped. Such a run is no evidence."""
    printed: str = ""
    printed_at_start: int = 0
    """How many of the printed lines came before the first call of a model."""
    files: dict[str, File] = {}
    samples: list[Sample] = []
    generations: list[Generation] = []
    formats: list[str] = []
    drops_out: bool = False
    sites: list[Site] = []
    opened: list[str] = []
    sources: list[str] = []
    installed_elsewhere: list[str] = []
    machine: Machine | None = None

    @property
    def working_seconds(self) -> float:
        return self.seconds - self.startup_seconds

    @property
    def padding(self) -> float:
        """The share of its models' input positions that are padding."""
        padded = sum(site.padded for site in self.sites)
        return padded / max(1, sum(site.tokens for site in self.sites))

    @property
    def compiles(self) -> bool:
        return any(site.is_compiled for site in self.sites)


class Comparison(Record):
    """What comparing one kind of evidence with the baseline's found."""

    compared: int = 0
    error: float = 0.0
    """The relative error that is largest against its bound."""
    allowed: float = 0.0
    problem: str = ""
    """How the sides differ."""
    doubt: str = ""
    """Why a part could not be compared."""
    remark: str = ""
    lacks_inputs: bool = False
    """Whether the problem is only that the candidate's model never gets some inputs."""
    is_another_form: bool = False
    """Whether the doubt is only that the model gets the same inputs and returns other shapes."""

    def note_error(self, error: float, allowed: float) -> None:
        if not error * max(self.allowed, 1e-300) <= self.error * allowed or not self.allowed:
            self.error = error
            self.allowed = allowed
