"""Follows generated text token by token, in `generate` or in the job's own loop.

A choice is an `argmax` or a `multinomial` after a model call. Given the baseline's generations, the
job is made to choose the same tokens (teacher forcing), so that every position can be compared.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import channel
from .rows import Inputs, fingerprints

_WIDEST_TIE = 0.6
_SAME_INPUT = 1e-3


@dataclass
class _Row:
    key: str
    floats: list[float]
    tokens: list[int] = field(default_factory=list)
    distributions: list[float] = field(default_factory=list)
    """For each token, a fingerprint of the roots of the probabilities, and the least root."""
    is_sampled: bool = False
    is_near_a_tie: bool = False
    forced: list[int] = field(default_factory=list)
    """The steps at which the job's own choice was another."""
    widest_gap: float = 0.0
    follows: int | None = None
    is_open: bool = True


class Generations:
    def __init__(self, plan: dict[str, Any], report: Callable[..., None]) -> None:
        self._planned = plan["generations"]
        self._tie = plan["near_tie"]
        self._report = report
        self._unused = defaultdict(list)
        for number, generation in enumerate(self._planned):
            self._unused[generation["key"]].append(number)
        self._inputs: Inputs | None = None
        self._rows: list[_Row] = []
        self._ends: set[int] = set()
        self._in_generate = False
        self._awaits_a_choice = False
        self._vocabulary = 0
        self.steps = 0
        """How many tokens of generations have been chosen, without those beyond the baseline's."""

    def continues(self, inputs: Inputs) -> bool:
        """Return whether this call feeds the last choice back. If so, it is the next step."""
        before = self._inputs.fed_back if self._inputs else None
        now = inputs.fed_back
        if before is None or now is None or self._awaits_a_choice or not self._rows:
            return False
        width = now.shape[-1]
        if width not in (1, before.shape[-1], before.shape[-1] + 1) or now.dim() != 2:
            return False
        if int(now.max()) >= self._vocabulary:  # the choice was of a class, not of a token
            return False
        expected = [
            [last, row.tokens[-1]][-width:] if row.is_open else None
            for row, last in zip(self._rows, before[:, -1].tolist())
        ]
        places = _places(now[:, -2:].tolist(), expected)
        if all(place is None for place in places):
            return False
        for number, row in enumerate(self._rows):
            if number not in places:
                self._close(row)
        self._rows = [
            _Row("", [], is_open=False) if place is None else self._rows[place] for place in places
        ]
        self._inputs = inputs
        self._awaits_a_choice = True
        return True

    def goes_on_through(self, inputs: Inputs) -> bool:
        """Return whether this call may be the rest of the last, as an output layer's is."""
        has_tokens = self._inputs is not None and self._inputs.fed_back is not None
        return has_tokens and self._awaits_a_choice and inputs.fed_back is None

    def begin(self, inputs: Inputs, ends: set[int], in_generate: bool = False) -> None:
        """Take a call's rows as the prompts of any choices that follow."""
        self.finish()
        self._inputs = inputs
        self._ends = ends
        self._in_generate = in_generate
        self._awaits_a_choice = True

    def choose(self, scores: Any, chosen: Any, is_sampled: bool) -> Any:
        """Record a choice among `scores`, and return it with the baseline's tokens put in."""
        if self._inputs is None or not self._awaits_a_choice:
            return chosen
        if scores.dim() not in ((2,) if self._in_generate else (1, 2, 3)) or scores.shape[-1] < 2:
            return chosen
        scores = torch.atleast_2d(scores[:, -1] if scores.dim() == 3 else scores).detach()
        if not self._rows:
            self._rows = self._new_rows(len(scores), is_sampled)
        if len(scores) != len(self._rows):
            return chosen
        self._awaits_a_choice = self._in_generate
        self._vocabulary = scores.shape[-1]
        result = chosen.clone()
        latest = result.view(len(scores), -1)[:, -1]
        roots = _probabilities(scores, is_sampled).sqrt()
        least = roots.masked_fill(roots == 0, 1.0).amin(-1) * (roots == 0).any(-1)
        best = roots.topk(2).values.tolist()
        described = zip(self._rows, latest.tolist(), fingerprints(roots), least.tolist(), best)
        for number, (row, own, values, smallest, (first, second)) in enumerate(described):
            if not row.is_open or (self._in_generate and self._ends & set(row.tokens[-1:])):
                continue
            row.is_near_a_tie = second >= first * math.exp(-_WIDEST_TIE / 2)
            token = self._token_for(row, own, roots[number])
            if token != own:
                row.forced.append(len(row.tokens))
                ratio = roots[number, own] / roots[number, token].clamp(min=1e-30)
                row.widest_gap = max(row.widest_gap, 2 * math.log(ratio))
                latest[number] = token
            row.tokens.append(token)
            row.distributions += [*values, smallest]
            if self._in_generate or len(row.tokens) > 1:
                is_planned = row.follows is not None and len(row.tokens) <= len(self._wanted(row))
                self.steps += is_planned or not self._planned
        return result

    def _wanted(self, row: _Row) -> list[int]:
        return [] if row.follows is None else list(self._planned[row.follows]["tokens"])

    def _token_for(self, row: _Row, own: int, roots: Any) -> int:
        wanted = self._wanted(row)[len(row.tokens) :]
        if row.follows is None or not wanted or wanted[0] >= len(roots):
            return own
        # A lone choice, such as of a class, is judged by the call's output. Only a tie is settled.
        is_far = roots[wanted[0]] < roots[own] * math.exp(-self._tie / 2)
        return own if self._planned[row.follows]["is_lone"] and is_far else wanted[0]

    def _new_rows(self, count: int, is_sampled: bool) -> list[_Row]:
        """Return a row for each sequence. `generate` may repeat each prompt."""
        assert self._inputs is not None
        repeats, rest = divmod(count, self._inputs.count)
        if rest or (repeats > 1 and not self._in_generate):
            return []
        prompts = zip(self._inputs.keys, self._inputs.float_fingerprints)
        rows = [
            _Row(key, floats, is_sampled=is_sampled)
            for key, floats in prompts
            for _ in range(repeats)
        ]
        for row in rows:
            row.follows = self._counterpart(row)
        return rows

    def _counterpart(self, row: _Row) -> int | None:
        """Return the first of the baseline's generations from this prompt that no row follows."""
        unused: list[int] = self._unused[row.key]
        for number in unused:
            theirs = self._planned[number]["floats"]
            if len(theirs) != len(row.floats):
                continue
            if not theirs or math.dist(theirs, row.floats) <= _SAME_INPUT * theirs[0]:
                unused.remove(number)
                return number
        return None

    def finish_generate(self, sequences: Any, is_sampled: bool) -> None:
        """End a call of `generate`. Without choices, as in a beam search, only its text is kept."""
        assert self._inputs is not None
        is_a_table = torch.is_tensor(sequences) and sequences.dim() == 2
        if is_a_table and self._rows and len(sequences) == len(self._rows):
            self._drop_choices_after_a_stop(sequences)
        elif is_a_table and not self._rows:
            source = self._inputs.source
            if source is not None:
                repeats = max(1, len(sequences) // len(source))
                if torch.equal(sequences[::repeats, : source.shape[1]], source):
                    sequences = sequences[:, source.shape[1] - 1 :]
            self._rows = self._new_rows(len(sequences), is_sampled)
            for row, tokens in zip(self._rows, sequences[:, 1:].tolist()):
                ends = [index for index, token in enumerate(tokens) if token in self._ends]
                row.tokens = tokens[: ends[0] + 1] if ends else tokens
        self.finish()

    def _drop_choices_after_a_stop(self, sequences: Any) -> None:
        """A row that met a stop string goes on choosing beside the others, and gets padding."""
        steps = max(len(row.tokens) for row in self._rows)
        tails = sequences[:, sequences.shape[1] - steps :].tolist()
        if not any(row.tokens == tail for row, tail in zip(self._rows, tails)):
            return  # the model returns something else than its choices
        for row, tail in zip(self._rows, tails):
            stops = [step for step, (own, kept) in enumerate(zip(row.tokens, tail)) if own != kept]
            if stops and len(set(tail[stops[0] :])) == 1:
                del row.distributions[len(row.distributions) // len(row.tokens) * stops[0] :]
                del row.tokens[stops[0] :]
                row.forced = [step for step in row.forced if step < stops[0]]

    def finish(self, is_cut: bool = False) -> None:
        for row in self._rows:
            self._close(row, is_cut)
        self._rows = []
        self._inputs = None

    def _close(self, row: _Row, is_cut: bool = False) -> None:
        is_lone = len(row.tokens) == 1 and not (self._in_generate or row.is_sampled)
        matters = not is_lone or row.is_near_a_tie or row.follows is not None
        if row.is_open and row.tokens and matters:
            kept = ("key", "floats", "tokens", "is_sampled", "forced", "widest_gap", "follows")
            self._report(
                generation={
                    **{name: getattr(row, name) for name in kept},
                    "distributions": channel.pack(row.distributions),
                    "is_lone": is_lone,
                    "has_ended": row.tokens[-1] in self._ends,
                    "is_cut": is_cut,
                }
            )
        row.is_open = False


def _places(tails: list[list[int]], expected: list[list[int] | None]) -> list[int | None]:
    """Return the earlier row that each row continues. A loop may drop the rows that have ended."""
    if len(tails) == len(expected):
        return [number if tail == expected[number] else None for number, tail in enumerate(tails)]
    remaining = iter(enumerate(expected))
    return [next((n for n, wanted in remaining if wanted == tail), None) for tail in tails]


def _probabilities(scores: Any, is_sampled: bool) -> Any:
    """Return the distribution that logits, log-probabilities or weights stand for."""
    scores = scores.float()
    total = scores.sum(-1, keepdim=True)
    are_weights = is_sampled or bool((scores >= 0).all() and ((total - 1).abs() < 0.02).all())
    return scores / total if are_weights else scores.softmax(-1)
