"""Compares two greedy answers to one request: the same, apart by a near-tie, or wrong."""

import itertools
import math
import re
from typing import Literal

from outpace.verify import divergence
from outpace.verify.case import RULES
from outpace.verify.evidence import Record
from outpace.verify.replies import Answer, Token

Relation = Literal["same", "near_tie", "wrong", "unknown"]

_END = re.compile(r"|<.*>")
_LEAST_TIE = 0.05
_SHIFT_FACTOR = 5


class Rescored(Record):
    """An answer's tokens and log-probabilities, from one forward pass of the model.

    `logprobs` and `best` have one more entry than `tokens`, for an end token after the text.
    """

    tokens: list[int]
    logprobs: list[float]
    best: list[float]

    def gaps(self, stopped: bool) -> list[float]:
        """Return each token's gap to the best one, and the end token's too if `stopped`."""
        gaps = [best - own for own, best in zip(self.logprobs, self.best, strict=True)]
        length = len(self.tokens) + 1 if stopped else len(self.tokens)
        return gaps[:length]


def key_of(answer: Answer) -> str:
    layout = "".join(f"/{part.kind} {len(part.text)}" for part in answer.parts or [])
    return f"{answer.request}{layout}:{answer.text}"


def relation(
    ours: Answer,
    theirs: Answer,
    rescored: dict[str, Rescored],
    tolerance: float,
    rules: int = RULES,
) -> tuple[Relation, str]:
    """Return how the candidate's answer (`theirs`) relates to the baseline's, and the details.

    `tolerance` is the largest margin in log-probability that counts as a near-tie.
    """
    if ours.says_the_same_as(theirs):
        return "same", ""
    if ours.text == theirs.text:
        return "wrong", f"has the same text as {_layout(theirs)}, not as {_layout(ours)}"
    served = _served_margin(ours, theirs) if rules >= 4 else None
    # A near-tie at the last token may swap it for one that is only its beginning.
    may_be_a_tie = served is not None and served <= tolerance
    if not (may_be_a_tie and ours.token_count == theirs.token_count):
        if theirs.finish == "length" and ours.text.startswith(theirs.text):
            return "wrong", f"is cut off after {len(theirs.text)} of {len(ours.text)} characters"
        if ours.finish == "length" and theirs.text.startswith(ours.text):
            return "wrong", "goes on past its limit"
    before = rescored.get(key_of(ours))
    after = rescored.get(key_of(theirs))
    if served is None and not (ours.parts or theirs.parts):
        served = _margin_in_plain_text(ours, theirs)
    if served is not None:
        margin = served
        if theirs.tokens:
            # Rounding can only flip a margin about as large as the shifts that it is seen to cause.
            largest_shift = max(_logprob_shifts(ours, theirs), default=0.0)
            tolerance = min(tolerance, max(_LEAST_TIE, _SHIFT_FACTOR * largest_shift))
    elif before and after and _is_the_served_model(before, ours, tolerance):
        margin = _rescored_margin(before, after, ours, theirs, tolerance)
    else:
        return "unknown", f"is {_first_difference(ours, theirs)}"
    if margin <= tolerance:
        return "near_tie", ""
    by = f"by {margin:.2f} in log-probability" if math.isfinite(margin) else "by far"
    return "wrong", f"is {_first_difference(ours, theirs)}, which the model prefers {by}"


def _layout(answer: Answer) -> str:
    return " and ".join(f"{part.kind} of {len(part.text)} characters" for part in answer.all_parts)


def _first_difference(ours: Answer, theirs: Answer) -> str:
    """Quote both texts around the first character at which they differ."""
    start = max(0, divergence.shared_length(ours.text, theirs.text) - 12)
    return f"{theirs.text[start : start + 40]!r}, not {ours.text[start : start + 40]!r}"


def _served_margin(ours: Answer, theirs: Answer) -> float | None:
    """Return the baseline's margin, or the candidate's where it goes on after the baseline's end.

    A stream may give no log-probabilities for the token that ends it.
    """
    margin = divergence.served_margin(ours, theirs)
    if margin is None and ours.finish != "length" and theirs.text.startswith(ours.text):
        # The candidate may have been made to go on, although it preferred to end.
        own = divergence.served_margin(theirs, ours)
        return None if own is None else abs(own)
    return margin


def _margin_in_plain_text(ours: Answer, theirs: Answer) -> float | None:
    """Return by how much the baseline prefers its own token where the texts first differ.

    The tokens need to spell the text only up to there. Return None if the log-probabilities that
    the baseline served do not say.
    """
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
                p
                for text, p in rivals.items()
                if (text and rest.startswith(text) if rest else _END.fullmatch(text))
            ]
            # A token's spelling may differ from its text, as when it is half of a character.
            spelt_plainly = ours.text.startswith("".join(token.text for token in ours.tokens[:-1]))
            if fitting:
                return own.logprob - max(fitting)
            return math.inf if spelt_plainly else None
    return None


def _logprob_shifts(ours: Answer, theirs: Answer) -> list[float]:
    """Return how far the sides' top log-probabilities differ, up to the first different token."""
    common = len(_common_tokens(ours, theirs)) + 1
    pairs = list(zip(ours.tokens, theirs.tokens, strict=False))[:common]
    return [
        abs(own.rivals[text] - other.rivals[text])
        for own, other in pairs
        for text in own.rivals.keys() & other.rivals
    ]


def _is_the_served_model(scored: Rescored, answer: Answer, tolerance: float) -> bool:
    """Return whether the scorer finds at least four fifths of the answer's tokens greedy."""
    gaps = scored.gaps(answer.finish == "stop")
    return sum(gap > tolerance for gap in gaps) <= len(gaps) / 5


def _rescored_margin(
    before: Rescored, after: Rescored, ours: Answer, theirs: Answer, tolerance: float
) -> float:
    """Return by how much the scorer prefers other tokens to the candidate's, at worst.

    The candidate's whole answer must be greedy, not only the first token that differs.
    """
    if theirs.finish == "length" and len(after.tokens) < 0.9 * len(before.tokens):
        return math.inf
    common = zip(before.tokens, after.tokens, strict=False)
    turn = next(
        (i for i, (a, b) in enumerate(common) if a != b), min(len(before.tokens), len(after.tokens))
    )
    # Tokenizing a text does not always give back the tokens that made it. The baseline's answer
    # shows how often that happens.
    misfits = sum(gap > tolerance for gap in before.gaps(ours.finish == "stop"))
    later_gaps = sorted(after.gaps(theirs.finish == "stop")[turn + 1 :], reverse=True)
    excused = misfits + len(after.tokens) // 50
    later = later_gaps[excused:]
    return max([before.logprobs[turn] - after.logprobs[turn], *later[:1]])


def logprob_gaps(ours: Answer, theirs: Answer) -> list[float]:
    """Return each token's difference in log-probability, as long as the tokens are the same."""
    return [
        abs(own.logprob - other.logprob)
        for own, other in _common_tokens(ours, theirs)
        if own.is_scored and other.is_scored
    ]


def _common_tokens(ours: Answer, theirs: Answer) -> list[tuple[Token, Token]]:
    pairs = zip(ours.tokens, theirs.tokens, strict=False)
    return list(itertools.takewhile(lambda pair: pair[0].text == pair[1].text, pairs))
