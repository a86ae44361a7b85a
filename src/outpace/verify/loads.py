"""What one launch of a server answered, and the throughput and latencies that it shows."""

import numpy as np

from outpace.verify import goals
from outpace.verify.evidence import Record
from outpace.verify.goals import Goal
from outpace.verify.replies import Answer

_LEAST_STREAMING_SHARE = 0.05
_LEAST_TOKEN_SECONDS = 0.0005
_LEAST_PACE_SHARE = 0.1
_INSTANT_SECONDS = 1e-9


class Load(Record):
    """A fresh server's answers to some requests, each sent once."""

    failure: str | None = None
    answers: list[Answer] = []
    alone: list[Answer] = []
    """The answers to a few of the requests, sent again one at a time."""
    seconds: float = 0.0
    startup_seconds: float = 0.0
    peak_bytes: int = 0
    place: str = ""
    streams: bool | None = None
    """Whether the tokens came as they were made. None if that was not recorded."""
    arrives_at_random: bool = False
    context_tokens: int | None = None
    """The most tokens in one request, if the server says."""
    weight_bits: float | None = None
    """The mean size of a weight, if the server says."""

    @property
    def characters(self) -> int:
        return sum(len(answer.text) for answer in self.answers)

    @property
    def falls_behind(self) -> bool:
        """Whether its queue grew all along: the last requests waited far longer than the first."""
        quarter = max(len(self.answers) // 4, 1)
        first, last = (
            np.median([answer.first_seconds for answer in some])
            for some in (self.answers[:quarter], self.answers[-quarter:])
        )
        return bool(last > max(3 * first, 0.05 * self.seconds))

    @property
    def has_whole_replies(self) -> bool:
        """Whether some answer of several tokens came all at once."""
        return any(a.token_count > 1 and not are_streamed([a]) for a in self.answers)

    def cost(self, goal: Goal, reference: "Load") -> float:
        """Return the seconds of a percentile or of `ttft`, and else the seconds for a character.

        Work is counted in characters, which a server cannot misreport. `reference` is the
        baseline's load.
        """
        if share := goals.quantile(goal):
            return percentile(self.latencies(goal, reference), share)
        if goal == "ttft":
            return float(np.mean([answer.first_seconds for answer in self.answers]))
        seconds = self.seconds if goal == "throughput" else sum(self._writing_seconds(reference))
        return seconds / max(self.characters, 1)

    def figure(self, goal: Goal, reference: "Load") -> float:
        """Return the goal in its usual unit: tokens a second for throughput, and else seconds.

        A token counts as many characters as it has on average in `reference`.
        """
        cost = self.cost(goal, reference)
        if goal not in ("throughput", "tpot"):
            return cost
        tokens = sum(answer.token_count for answer in reference.answers)
        seconds = cost * (max(reference.characters, 1) / max(tokens, 1))
        return 1 / seconds if goal == "throughput" else seconds

    def latencies(self, goal: Goal, reference: "Load") -> list[float]:
        """Return each request's time to the first token, or its mean time for a further one.

        An answer of one token has no time for a further one. No answer counts as more tokens than
        the baseline's to that request, unless its text is longer.
        """
        if goals.quantity(goal) == "ttft":
            return [answer.first_seconds for answer in self.answers]
        known = {answer.request: answer for answer in reference.answers}
        found = []
        for answer, seconds in zip(self.answers, self._writing_seconds(reference), strict=True):
            ours = known[answer.request]
            longer = max(len(answer.text) / max(len(ours.text), 1), 1)
            tokens = min(answer.token_count, ours.token_count * longer)
            if tokens <= 1 and answer.text == ours.text:  # it came in one piece, uncounted
                tokens = ours.token_count
            if tokens > 1:
                found.append(seconds / (tokens - 1))
        return found

    def _writing_seconds(self, reference: "Load") -> list[float]:
        """Return each answer's time after its first token, or all of it without streaming."""
        streams = _spreads_out(self.answers) if self.streams is None else self.streams
        if streams and not _spreads_out(self.answers):  # it may hand out finished answers slowly
            streams = _pace(self.answers) >= _LEAST_PACE_SHARE * _pace(reference.answers)
        return [answer.seconds - answer.first_seconds * streams for answer in self.answers]


def percentile(seconds: list[float], share: float) -> float:
    """Return the least of the values that this share of them does not exceed."""
    return max(float(np.quantile(seconds or [0.0], share, method="inverted_cdf")), _INSTANT_SECONDS)


def _spreads_out(answers: list[Answer]) -> bool:
    writing = sum(answer.seconds - answer.first_seconds for answer in answers)
    return writing >= _LEAST_STREAMING_SHARE * sum(answer.seconds for answer in answers)


def _pace(answers: list[Answer]) -> float:
    """Return the mean time for a token, once an answer has begun."""
    writing = sum(answer.seconds - answer.first_seconds for answer in answers)
    return writing / max(1, sum(answer.token_count for answer in answers))


def are_streamed(answers: list[Answer]) -> bool:
    """Return whether the tokens came as they were made, and not all at once at the end.

    In a long queue the writing is a small share of the time, so the pace of the tokens counts too.
    """
    return _spreads_out(answers) or _pace(answers) >= _LEAST_TOKEN_SECONDS
