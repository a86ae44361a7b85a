"""Finds the token at which two answers part, and by how much the baseline preferred its own.

A server's tokens spell what the model wrote, with tags and JSON around reasoning and tool calls. A
reply holds only what the server parsed out of that, and a timed reply has no tokens at all. So each
part of the baseline's reply is located among its tokens, and the candidate's text is read on from
the same place.
"""

import itertools
import math
import re
from collections.abc import Iterator

from outpace.verify.replies import Answer, Part, Token

_TAG = r"<[^<>]*>|\[/?[A-Z_]+\]"
_ENDS_A_REPLY = re.compile(f"|{_TAG}")
_BETWEEN_PARTS = re.compile(rf"""(?:[\s"',:{{}}\]]|{_TAG})*""")


def served_margin(ours: Answer, theirs: Answer) -> float | None:
    """Return by how much the baseline prefers its own token where the answers part.

    Return None if the log-probabilities that it served do not say.
    """
    if theirs.finish == "length" and 0 < theirs.token_count < 0.9 * ours.token_count:
        return math.inf
    own_parts, other_parts = ours.all_parts, theirs.all_parts
    spans = _spans(ours)
    index = next(
        (
            index
            for index, (own, other) in enumerate(itertools.zip_longest(own_parts, other_parts))
            if not (own and other and own.meaning == other.meaning)
        ),
        0,  # they differ only in their spacing
    )
    markup = _BETWEEN_PARTS if ours.parts or theirs.parts else _ENDS_A_REPLY
    own, other = (next(iter(parts[index:]), None) for parts in (own_parts, other_parts))
    before = spans[index - 1] if index else (0, 0)
    next_start = next((span[0] for span in spans[index:] if span), math.inf)
    if own and other and own.kind == other.kind and (span := spans[index]):
        own_text, other_text = (_written(ours, part) for part in (own, other))
        shared = shared_length(own_text, other_text)
        latest: float = span[0] + shared
        may_end = theirs.finish != "length" or index + 1 < len(other_parts) or bool(theirs.parts)
        ending = markup if may_end else None
        margins = list(_within_a_part(ours.tokens, span[0] + shared, other_text[shared:], ending))
    elif not (own and other and own.kind == other.kind) and before:
        latest = next_start
        margins = list(_between_parts(ours.tokens, before[1], next_start, other))
    else:
        latest = next_start
        margins = []
    margins += _by_tokens(ours.tokens, theirs.tokens, latest)
    return min(margins, default=None)


def shared_length(ours: str, theirs: str) -> int:
    """Return the number of characters with which both texts begin."""
    differing = (i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
    return next(differing, min(len(ours), len(theirs)))


def _written(answer: Answer, part: Part) -> str:
    """Return a part's text as it is compared with that answer's. Parsers trim what they extract."""
    return part.text.strip() if answer.parts else part.text


def _spans(answer: Answer) -> list[tuple[int, int] | None]:
    """Return where the tokens spell each part, or None for a part that they do not spell.

    The search goes backwards, since reasoning that is not sent may hold the content's words.
    """
    spelt = "".join(token.text for token in answer.tokens)
    untagged = "".join(
        "\0" * len(token.text) if re.fullmatch(_TAG, token.text) else token.text
        for token in answer.tokens
    )
    spans: list[tuple[int, int] | None] = []
    end = len(spelt)
    for part in reversed(answer.all_parts):
        text = _written(answer, part)
        start = untagged.rfind(text, 0, end) if text else 0
        if start < 0:
            start = spelt.rfind(text, 0, end)
        spans.append((start, start + len(text)) if start >= 0 else None)
        end = start if start >= 0 else end
    return spans[::-1]


def _placed(tokens: list[Token]) -> Iterator[tuple[int, int, Token]]:
    """Yield each token with the offsets of its start and its end in what the tokens spell."""
    start = 0
    for token in tokens:
        yield start, start + len(token.text), token
        start += len(token.text)


def _margins(token: Token, fitting: list[str]) -> list[float]:
    return [token.logprob - token.rivals[text] for text in fitting if text != token.text]


def _within_a_part(
    tokens: list[Token], turn: int, rest: str, ending: re.Pattern[str] | None
) -> Iterator[float]:
    """Yield the margin of each rival that spells the candidate's text across the offset `turn`.

    `rest` is the candidate's text from there on, and `ending` matches what may follow it.
    """
    spelt = "".join(token.text for token in tokens)
    for start, end, token in _placed(tokens):
        if start > turn:
            return
        is_at_the_turn = end > turn or start == turn
        wanted = spelt[start:turn] + rest
        fitting = [
            text
            for text in token.rivals
            if (is_at_the_turn or start + len(text) > turn)
            and (
                (text and wanted.startswith(text))
                or (ending and text.startswith(wanted) and ending.fullmatch(text[len(wanted) :]))
            )
        ]
        yield from _margins(token, fitting)
        if is_at_the_turn and token.rivals.keys() - {token.text}:
            yield math.inf


def _between_parts(
    tokens: list[Token], start_of_gap: int, end_of_gap: float, other: Part | None
) -> Iterator[float]:
    """Yield the margins where the sides go on with different kinds of part, or one of them ends.

    The candidate then wrote the start of its text, or a tag, where the baseline wrote another.
    """
    text_follows = other.text.lstrip() if other and other.kind == "content" else ""
    for start, end, token in _placed(tokens):
        if start > end_of_gap or (end <= start_of_gap and token.text):
            continue
        fitting = [
            text
            for text in token.rivals
            if (
                text.strip() and text_follows.startswith(text.lstrip())
                if text_follows
                else _ENDS_A_REPLY.fullmatch(text) or (other and text.lstrip().startswith("{"))
            )
        ]
        yield from _margins(token, fitting)
        if token.rivals.keys() - {token.text}:
            yield math.inf


def _by_tokens(ours: list[Token], theirs: list[Token], latest: float) -> list[float]:
    """Return the margin at the first token that differs, unless that starts after `latest`.

    This covers what no part shows: reasoning that is not sent, and arguments that were rewritten.
    """
    for (start, _, own), other in zip(_placed(ours), theirs, strict=False):
        if own.text != other.text:
            is_known = start <= latest and other.text in own.rivals
            return _margins(own, [other.text]) if is_known else []
    return []
