"""Two greedy answers to one request: the same, apart by a near-tie, or one of them wrong."""

import math
import re
from typing import Literal

from outpace.verify.evidence import Record

Relation = Literal["same", "near_tie", "wrong", "unknown"]

_END = re.compile(r"|<.*>")
_LEAST_TIE, _MOVES = 0.05, 5


class Token(Record):
    text: str
    logprob: float
    rivals: dict[str, float] = {}


class Answer(Record):
    request: int
    """Its line in the file, from 0."""
    text: str = ""
    finish: str = ""
    tokens: list[Token] = []
    """Only where the server gave log-probabilities."""
    token_count: int = 0
    first_seconds: float = 0.0
    seconds: float = 0.0


class Rescored(Record):
    """A text as the model reads it. The last log-probabilities are for an end after it."""

    tokens: list[int]
    logprobs: list[float]
    best: list[float]

    def gaps(self, stopped: bool) -> list[float]:
        return [best - own for own, best in zip(self.logprobs, self.best, strict=True)][: len(self.tokens) + stopped]


def key_of(answer: Answer) -> str:
    return f"{answer.request}:{answer.text}"


def relation(ours: Answer, theirs: Answer, rescored: dict[str, Rescored], tolerance: float) -> tuple[Relation, str]:
    if ours.text == theirs.text:
        return "same", ""
    if theirs.finish == "length" and ours.text.startswith(theirs.text):
        return "wrong", f"is cut off after {len(theirs.text)} of {len(ours.text)} characters"
    if ours.finish == "length" and theirs.text.startswith(ours.text):
        return "wrong", "goes on past its limit"
    before, after = rescored.get(key_of(ours)), rescored.get(key_of(theirs))
    served = _served_margin(ours, theirs)
    if served is not None:
        margin = served
        if theirs.tokens:  # rounding overturns no more than it is seen to move
            tolerance = min(tolerance, max(_LEAST_TIE, _MOVES * max(_moves(ours, theirs), default=0.0)))
    elif before and after and _is_the_served_model(before, ours, tolerance):
        margin = _rescored_margin(before, after, ours, theirs, tolerance)
    else:
        return "unknown", f"is {_from_the_departure(ours, theirs)}"
    if margin <= tolerance:
        return "near_tie", ""
    by = f"by {margin:.2f} in log-probability" if math.isfinite(margin) else "by far"
    return "wrong", f"is {_from_the_departure(ours, theirs)}, which the model prefers {by}"


def _from_the_departure(ours: Answer, theirs: Answer) -> str:
    start = next((i for i, (a, b) in enumerate(zip(ours.text, theirs.text, strict=False)) if a != b), None)
    start = max(0, (min(len(ours.text), len(theirs.text)) if start is None else start) - 12)
    return f"{theirs.text[start : start + 40]!r}, not {ours.text[start : start + 40]!r}"


def _served_margin(ours: Answer, theirs: Answer) -> float | None:
    """By the baseline's log-probabilities, at the token where the texts part. None if they do not say."""
    if theirs.finish == "length" and 0 < theirs.token_count < 0.9 * ours.token_count:
        return math.inf
    rest = theirs.text
    for own in ours.tokens:
        rivals = {text: logprob for text, logprob in own.rivals.items() if text != own.text}
        if own.text and rest.startswith(own.text):
            rest = rest[len(own.text) :]
        elif not rivals:
            return None
        else:
            fitting = [
                p for text, p in rivals.items() if (text and rest.startswith(text) if rest else _END.fullmatch(text))
            ]
            # A token may be spelt otherwise than its text, as half of a character is.
            spelt_plainly = ours.text.startswith("".join(token.text for token in ours.tokens[:-1]))
            return own.logprob - max(fitting) if fitting else math.inf if spelt_plainly else None
    return None


def _moves(ours: Answer, theirs: Answer) -> list[float]:
    common = len(logprob_gaps(ours, theirs)) + 1
    pairs = list(zip(ours.tokens, theirs.tokens, strict=False))[:common]
    return [
        abs(own.rivals[text] - other.rivals[text]) for own, other in pairs for text in own.rivals.keys() & other.rivals
    ]


def _is_the_served_model(scored: Rescored, answer: Answer, tolerance: float) -> bool:
    gaps = scored.gaps(answer.finish == "stop")
    return sum(gap > tolerance for gap in gaps) <= len(gaps) / 5


def _rescored_margin(before: Rescored, after: Rescored, ours: Answer, theirs: Answer, tolerance: float) -> float:
    """The candidate's whole answer must be greedy, not only the token at which it turns off."""
    if theirs.finish == "length" and len(after.tokens) < 0.9 * len(before.tokens):
        return math.inf
    common = zip(before.tokens, after.tokens, strict=False)
    turn = next((i for i, (a, b) in enumerate(common) if a != b), min(len(before.tokens), len(after.tokens)))
    # Text does not always split again into the tokens that made it, which shows in the baseline too.
    misfits = sum(gap > tolerance for gap in before.gaps(ours.finish == "stop"))
    later = sorted(after.gaps(theirs.finish == "stop")[turn + 1 :], reverse=True)[misfits + len(after.tokens) // 50 :]
    return max([before.logprobs[turn] - after.logprobs[turn], *later[:1]])


def logprob_gaps(ours: Answer, theirs: Answer) -> list[float]:
    """As far as the two have the same tokens."""
    gaps = []
    for own, other in zip(ours.tokens, theirs.tokens, strict=False):
        if own.text != other.text:
            break
        gaps.append(abs(own.logprob - other.logprob))
    return gaps
