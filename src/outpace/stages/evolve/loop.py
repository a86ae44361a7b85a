"""The outer loop of `outpace evolve`, and its final claim."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from outpace.errors import OutpaceError
from outpace.job.command import Command
from outpace.journal.evolution import Course, Direction
from outpace.journal.records import Outcome, Setup
from outpace.journal.store import Journal, Run
from outpace.patches.models.model import Model
from outpace.run.failure import LaunchFailed
from outpace.stages import finals, optimize, submission
from outpace.stages.authoring import keep_what_worked
from outpace.stages.doctor import doctor
from outpace.stages.evolve import evaluator, merging
from outpace.stages.evolve.controls import Controls
from outpace.stages.evolve.director import Director
from outpace.stages.evolve.lane import Lane
from outpace.stages.evolve.state import State
from outpace.stages.init import Work
from outpace.stages.instruct import instruct
from outpace.stages.session import Session, require_unchanged
from outpace.workloads.metric.runs import evaluators_files, left_readable

_USUAL_TRIALS, _MOST_FINALISTS, _MOST_EMPTY_ROUNDS = 10_000, 3, 3


def evolve(
    session: Session,
    command: Command | None,
    given: dict[str, Any],
    work: Work,
    course: dict[str, Any],
    resume: bool,
    instruction: str | None,
) -> Run:
    earlier = session.journal.latest("optimize")
    if resume and earlier and not earlier.keys("course"):
        raise OutpaceError("The latest run here is not one of `evolve`.", "Leave --resume out, to start one.")
    resume = resume and earlier is not None
    controls = Controls(session.project)
    controls.go_on() if resume else controls.forget()
    context, checked = optimize.begun(
        session, command, given if resume else {"trials": _USUAL_TRIALS} | given, work, resume
    )
    context.run.put("course", (context.run.get("course", Course) or Course()).model_copy(update=course))
    model = optimize.model_of(context, checked)
    instruct(context, instruction, model)
    workload, diagnosis = doctor(context)
    if model or context.run.require("setup", Setup).sealed is not None:
        submission.seal(context, workload)
    state = State(context, workload, diagnosis)
    _research(state, Director(state, model, _refuted_earlier(session.journal, context.run)), model)
    outcome = _or_the_earlier(state, _final_claim(state))
    outcome.machine, outcome.complete = diagnosis.machine, outcome.complete and not (state.halted or state.silence)
    outcome.notes += [*_notes(state, model), *dict.fromkeys(state.notes)]
    require_unchanged(session.project, context.run.require("setup", Setup))
    context.run.put("outcome", outcome)
    keep_what_worked(context.run, state.menu(outcome.choice), outcome, model)
    return context.run


def _research(state: State, director: Director, model: Model | None) -> None:
    empty_rounds = 0
    while evaluator.may_go_on(state):
        if model:
            model.deadline = state.context.deadline - evaluator.reserve(state)
        before = state.best.number
        _reopen_decided(state)
        directions = director.next_directions()
        _side_by_side(state, [Lane(state, direction, model) for direction in directions])
        merging.merge_wins(state)
        merging.pool_small_gains(state)
        dried_up = state.best.number == before and state.halted is None
        idle = dried_up and not director.look_again() and not directions and not _reopen_decided(state)
        empty_rounds = empty_rounds + 1 if idle else 0
        if empty_rounds >= (_MOST_EMPTY_ROUNDS if model else 1):
            break
    # What an interrupted lane has won needs no further trial to count.
    for direction in [direction for direction in state.directions if direction.status == "open"]:
        if node := state.leader_of(direction, "gain"):
            merging.promote(state, node, [(direction, node)])


def _side_by_side(state: State, lanes: list[Lane]) -> None:
    with ThreadPoolExecutor(state.course.lanes) as threads:
        try:
            for future in [threads.submit(lane.work) for lane in lanes]:
                future.result()
        except BaseException:
            state.context.workspace.closing.set()
            raise


def _reopen_decided(state: State) -> bool:
    decided = [
        node for node in state.nodes if node.fate == "waiting" and state.controls.decision(node.number) is not None
    ]
    for direction in (state.directions[node.direction - 1] for node in decided):
        direction.status = "open"
    return bool(decided)


def _refuted_earlier(journal: Journal, run: Run) -> list[Direction]:
    """Only where the job and its sources were the same."""
    now, found = run.require("setup", Setup), []
    for other in journal.runs(holding="direction"):
        then = other.require("setup", Setup)
        if other.id != run.id and (then.job, then.sources, then.options.terms) == (
            now.job,
            now.sources,
            now.options.terms,
        ):
            found += [direction for direction in other.all("direction", Direction) if direction.status == "refuted"]
    return found


def _final_claim(state: State) -> Outcome:
    """From runs that had no part in choosing. An earlier best gets its turn only if a later one is wrong."""
    for milestone in list(filter(state.holds, state.milestones))[::-1][:_MOST_FINALISTS]:
        menu = state.menu(milestone.choice)
        candidate = menu.variant(milestone.choice)
        try:
            verdict = state.workload.verify_finalist(candidate, evaluator.reserve(state))
            confirmation = state.workload.confirm(candidate) if verdict.result == "same" else None
        except LaunchFailed as failure:
            state.notes.append(f"The best version was not confirmed: a run {failure.summary}. `--resume` tries again.")
            return finals.no_gain(state.context, complete=False)
        verdict = confirmation.verdict if confirmation else verdict
        if confirmation and verdict.result == "same":
            if confirmation.measurement and confirmation.shows_a_gain:
                state.notes += finals.sealing_notes(candidate, confirmation.measurement, state.diagnosis)
                return finals.outcome_of(menu, milestone.choice, confirmation)
            measured = (
                f"measured {finals.interval_of(confirmation)}"
                if confirmation.speedup or confirmation.score
                else "ran out of time"
            )
            state.notes.append(f"In fresh runs the best version {measured}, which is no sure gain.")
            return finals.no_gain(state.context, complete=confirmation.settled)
        if verdict.result != "unproven":
            state.nodes[milestone.node - 1].fate, state.nodes[milestone.node - 1].detail = "different", verdict.reason
            state.save(state.nodes[milestone.node - 1])
        state.notes.append(f"Version {milestone.node} did not hold in fresh runs. {verdict.reason}.")
    return finals.no_gain(state.context, complete=True)


def _or_the_earlier(state: State, outcome: Outcome) -> Outcome:
    """A gain that an earlier sitting confirmed stands, until another is."""
    earlier = state.context.run.get("outcome", Outcome)
    standing = [milestone.choice for milestone in state.milestones if state.holds(milestone)]
    if outcome.changes or not (earlier and earlier.choice in standing[: -1 if outcome.complete else None]):
        return outcome
    if earlier.speedup and not finals.still_allowed(earlier, state.menu({}).options):
        return outcome
    return earlier.model_copy(update={"notes": [], "complete": outcome.complete})


def _notes(state: State, model: Model | None) -> list[str]:
    notes = [f"{state.halted} `outpace evolve --resume` goes on."] if state.halted else []
    notes += [f"The model gave no more answers: {state.silence.rstrip('.')}."] if state.silence else []
    if waiting := [str(node.number) for node in state.nodes if node.fate == "waiting"]:
        notes.append(f"Waiting for `outpace evolve --approve N`, then `--resume`: {', '.join(waiting)}.")
    menu = state.menu({})
    if model and menu.job.metric and menu.job.metric.is_evaluated:
        if not (menu.sealed and model.is_kept_from_hidden_files):
            notes.append("There was no isolation, so agents and their code could read the evaluator.")
        elif not evaluators_files(menu.project, menu.job.metric):
            notes.append("The evaluator's command names no file to hide, so agents could read the evaluator.")
        elif readable := left_readable(menu.project, menu.job.metric):
            notes.append(f"Agents and their code could read {readable[0]}. Only files outside the job are hidden.")
    return notes
