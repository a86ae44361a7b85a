"""Measures a node, and accepts only a verified gain above the noise. No model has a say here."""

import contextlib
import math

from outpace.journal.evolution import Node, mean_of
from outpace.journal.records import Trial
from outpace.run.failure import LaunchFailed
from outpace.search.strategy import Proposal
from outpace.stages.campaign import confirmation_seconds
from outpace.stages.evolve.state import State
from outpace.stages.trials import Trials

_MOST_MEASUREMENTS = 3
_BEYOND_DOUBT = 3.0
"""Thresholds, above which one measurement is enough."""


def may_go_on(state: State) -> bool:
    """Waits while the run is paused."""
    context, controls = state.context, state.controls
    if controls.is_paused:
        with state.hardware:
            if controls.is_paused:
                context.places.release()
                context.progress.done("paused; `outpace evolve --resume` goes on")
                controls.wait_while_paused(context.workspace.closing)
    if controls.is_stopped or context.workspace.closing.is_set():
        state.halted = "It was stopped."
    elif len(state.trials) >= state.menu({}).options.trials:
        state.halted = "Its trials are spent."
    elif context.seconds_left < reserve(state) + state.diagnosis.trial_seconds:
        state.halted = "Its time is spent."
    return state.halted is None


def reserve(state: State) -> float:
    return confirmation_seconds(state.diagnosis, 4)


def evaluate(state: State, node: Node, against: list[float]) -> Trial | None:
    """Sets the node's fate. None if it could not be measured. `against` are the speedups of what it must beat."""
    runner = Trials(state.context, state.workload, state.menu(node.choice), state.diagnosis.machine.device == "cpu")
    with state.hardware:
        if not may_go_on(state):
            return None
        deadline = state.context.deadline - reserve(state)
        proposal = Proposal(node.choice, state.directions[node.direction - 1].title)
        new = [f"patch:{node.patch}"] if node.patch else []
        trial = runner.run_on_top(len(state.trials) + 1, proposal, new, mean_of(against), deadline)
        if trial is None or trial.fate == "machine_fault":
            state.halted = f"The machine kept failing: a run {trial.detail}." if trial else "Its time is spent."
            return None
        node.choice = {name: value for name, value in node.choice.items() if name in trial.settings}
        try:
            _measure(state, runner, node, trial, against, deadline)
        except LaunchFailed as failure:
            runner.attribute(trial, failure)
            if failure.cause == "out_of_time" or str(trial.fate) == "machine_fault":
                state.halted = f"A run {failure.summary}."
                return None
        if trial.fate != "ran":
            node.fate = "different" if trial.status in ("different", "unproven") else "failed"
            node.detail = f"{trial.detail}\n{trial.output}".strip()
        state.add(trial)
    node.trial = trial.number
    state.context.progress.done(f"trial {trial.number}: {node.title}: {trial.summary}")
    return trial


def _measure(state: State, runner: Trials, node: Node, trial: Trial, against: list[float], deadline: float) -> None:
    if trial.fate != "ran" or not trial.speedup:
        return
    node.speedups, scores, candidate = [trial.speedup], [trial.score], runner.menu.variant(trial.settings)

    def gain() -> float:
        return math.log(mean_of(node.speedups) / mean_of(against))

    while len(node.speedups) < _MOST_MEASUREMENTS and 0 < gain() < _BEYOND_DOUBT * state.threshold(
        len(node.speedups), len(against)
    ):
        again = state.workload.screen(candidate, 1.0, deadline)
        node.speedups.append(again.speedup)
        scores.append(again.score)
    known = [score for score in scores if score is not None]
    trial.speedup, trial.score = mean_of(node.speedups), sum(known) / len(known) if known else None
    node.score, node.fate = trial.score, "no_gain"
    if gain() > 0:
        node.fate = "gain" if state.clears_the_noise(node.speedups, against) else "small"
    trial.status = "kept" if node.fate == "gain" else "no_gain"
    if gain() > 0 and runner.reject_unless_same(trial, state.workload.verify(candidate)):
        with contextlib.suppress(LaunchFailed):
            trial.detail += "".join(f". {found.sentence}" for found in [state.workload.locate(candidate)] if found)
