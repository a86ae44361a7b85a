"""Makes the lanes' wins the new best: merged and verified together, and small ones pooled until they show."""

import math
from typing import Literal

from outpace.job.spec import Choice
from outpace.journal.evolution import Direction, Milestone, Node, mean_of
from outpace.run.failure import LaunchFailed
from outpace.stages.evolve import evaluator
from outpace.stages.evolve.lane import joined
from outpace.stages.evolve.state import State

Win = tuple[Direction, Node]


def merge_wins(state: State) -> None:
    wins = _waiting(state, "gained", "gain")
    for win in [win for win in wins if win[0].start == state.best.choice][:1]:
        promote(state, win[1], [win])
    rest = [win for win in wins if not _own(*win).items() <= state.best.choice.items()]
    # All at once. If some do not get along, one at a time.
    if rest and not _try(state, rest, "merge") and len(rest) > 1:
        for win in rest:
            _try(state, [win], "merge")
    for win in wins[:1]:  # one that started elsewhere may be better by itself
        promote(state, win[1], [win])
    _close(state, wins)


def pool_small_gains(state: State) -> None:
    small = _waiting(state, "small", "small")
    if len(small) > 1 and sum(_gain(*win) for win in small) > state.threshold(3, len(state.best.speedups)):
        _try(state, small, "pool")
        _close(state, small)


def _waiting(state: State, status: str, fate: str) -> list[Win]:
    leaders = [(d, state.leader_of(d, fate)) for d in state.directions if d.status == status]
    return sorted(((d, node) for d, node in leaders if node), key=lambda win: -mean_of(win[1].speedups))


def _own(direction: Direction, node: Node) -> Choice:
    return {name: value for name, value in node.choice.items() if direction.start.get(name) != value}


def _gain(direction: Direction, node: Node) -> float:
    return max(1e-6, math.log(mean_of(node.speedups) / mean_of(direction.start_speedups)))


def _try(state: State, wins: list[Win], source: Literal["merge", "pool"]) -> bool:
    best, choice = state.best, state.best.choice
    for win in reversed(wins):
        choice = joined(state, choice, _own(*win))
    title = f"{source.capitalize()}: {', '.join(direction.title for direction, _ in wins)}"[:160]
    if choice == best.choice or not evaluator.may_go_on(state):
        return False
    fields = {"key": f"{source} {len(state.directions)}", "start": best.choice, "start_speedups": best.speedups}
    direction = state.new_direction(title=title, source=source, status="done", **fields)
    node = Node(number=0, direction=direction.number, title=title, choice=choice)
    if evaluator.evaluate(state, node, best.speedups) is None:
        return False
    state.add(node)
    return node.fate == "gain" and promote(state, node, wins)


def promote(state: State, node: Node, wins: list[Win]) -> bool:
    if node.fate != "gain" or not state.clears_the_noise(node.speedups, state.best.speedups):
        return False
    try:
        with state.hardware:  # every later version would inherit a fault that only these checks see
            verdict = state.workload.verify_finalist(
                state.menu(node.choice).variant(node.choice), evaluator.reserve(state)
            )
    except LaunchFailed as failure:
        state.halted = f"A run {failure.summary}."
        return False
    if verdict.result != "same":
        node.fate, node.detail = "different", verdict.reason
        state.save(node)
        return False
    whole = sum(_gain(*win) for win in wins)
    shares = {direction.number: _gain(direction, won) / whole for direction, won in wins}
    state.add(
        Milestone(
            number=0, node=node.number, choice=node.choice, speedups=node.speedups, score=node.score, shares=shares
        )
    )
    state.context.progress.done(f"new best: {node.title}")
    return True


def _close(state: State, wins: list[Win]) -> None:
    for direction, _ in wins if state.halted is None else ():
        direction.status = "done"
        state.save(direction)
