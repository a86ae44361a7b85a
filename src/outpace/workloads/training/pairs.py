"""Timed launches, two at a time."""

import contextlib
from dataclasses import dataclass

from outpace.job.variant import Variant
from outpace.run.launch import Launch, Limits
from outpace.run.spawn import Mode
from outpace.run.workspace import Workspace
from outpace.verify.evidence import Pair, Sample, Timed, Turn
from outpace.workloads.training.plan import Plan

_HOPELESS = 1.5


class _Side:
    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.turns: list[Turn] = []
        self._startup_seconds = 0.0
        self._compiles = 0

    def warm_up(self, updates: int) -> None:
        for until in (1, updates):
            gate = self.launch.advance(until)
            self._startup_seconds += gate.seconds
            self._compiles = gate.compiles

    def take_turn(self, until: int) -> None:
        updates = until - self.launch.update
        gate = self.launch.advance(until)
        compiled, self._compiles = gate.compiles > self._compiles, gate.compiles
        self.turns.append(
            Turn(updates=updates, seconds=gate.seconds, inside_seconds=gate.inside_seconds, compiled=compiled)
        )

    def finish(self) -> Timed:
        answers = self.launch.ask("collect")
        return Timed(
            startup_seconds=self._startup_seconds,
            turns=self.turns,
            peak_bytes=max(answer["peak_bytes"] for answer in answers),
            replaced_clocks=sorted({name for answer in answers for name in answer["replaced_clocks"]}),
            samples=[[Sample.model_validate(update) for update in rank.updates] for rank in self.launch.ranks],
        )


@dataclass(frozen=True)
class Pairing:
    workspace: Workspace
    limits: Limits
    plan: Plan
    screening: bool = False
    """A shorter window, cut off once the candidate is hopeless."""
    start_together: bool = False

    def alone(self, variant: Variant) -> Timed:
        with self._launch(variant) as launch:
            side = _Side(launch)
            side.warm_up(self.plan.warmup)
            for until in self.plan.gates(self.screening):
                side.take_turn(until)
            return side.finish()

    def in_sequence(self, baseline: Variant, candidate: Variant, candidate_first: bool) -> Pair:
        order = [candidate, baseline] if candidate_first else [baseline, candidate]
        return _pair([self.alone(variant) for variant in order], candidate_first, interleaved=False)

    def interleaved(self, baseline: Variant, candidate: Variant, candidate_first: bool) -> Pair:
        """Both are alive, and take short turns while the other is frozen, so they meet the same noise."""
        with contextlib.ExitStack() as stack:
            order = [candidate, baseline] if candidate_first else [baseline, candidate]
            starting = (_Side(stack.enter_context(self._launch(variant))) for variant in order)
            sides = []
            for side in list(starting) if self.start_together else starting:
                side.warm_up(self.plan.warmup)
                side.launch.freeze()
                sides.append(side)
            # Strict alternation: each turn follows the other side's, and finds the caches equally cold.
            for until in self.plan.gates(self.screening):
                for side in sides:
                    side.launch.thaw()
                    side.take_turn(until)
                    side.launch.freeze()
                if self.screening and _is_hopeless(*(sides[::-1] if candidate_first else sides)):
                    break
            for side in sides:
                side.launch.thaw()
            pair = _pair([side.finish() for side in sides], candidate_first, interleaved=True)
            return pair.model_copy(update={"started_together": self.start_together})

    def _launch(self, variant: Variant) -> Launch:
        return Launch(self.workspace, variant, Mode(), self.limits)


def _is_hopeless(baseline: _Side, candidate: _Side) -> bool:
    turns = list(zip(baseline.turns, candidate.turns, strict=True))
    return len(turns) >= 2 and all(b.seconds > _HOPELESS * a.seconds and not b.compiled for a, b in turns)


def _pair(in_order: list[Timed], candidate_first: bool, interleaved: bool) -> Pair:
    baseline, candidate = in_order[::-1] if candidate_first else in_order
    return Pair(baseline=baseline, candidate=candidate, candidate_first=candidate_first, interleaved=interleaved)
