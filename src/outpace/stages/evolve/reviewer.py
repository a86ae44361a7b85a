"""Reads a written patch that gained. It can only take away: an exploit is void, and a stray gain cannot become best."""

import re

from outpace.journal.evolution import Node
from outpace.patches import author
from outpace.patches.models.model import Model
from outpace.stages.evolve.state import State
from outpace.workloads.training import touches

_MOST_PLAIN_LINES = 60
_OUTSIDE = re.compile(r"\b(subprocess|shutil|socket|requests|urllib|os\.(system|remove|environ)|open\(|load_inline)")


def review(state: State, node: Node, model: Model | None) -> None:
    direction = state.directions[node.direction - 1]
    if node.fate == "different" and "sees future tokens" in node.detail:
        verdict, reason = "void", node.detail
    elif model and node.fate in ("gain", "small") and direction.source == "model":
        result = (
            f"It gave {node.speedup:.2f}x over the original." if node.score is None else f"It scored {node.score:.5g}."
        )
        menu = state.menu({})
        options = menu.options.with_notes(state.controls.notes)
        verdict, reason = author.review(model, options, menu.job, node.diff, result, direction.title)
    else:
        return
    node.detail = reason
    if reason.startswith("not reviewed"):
        state.notes.append(f"{node.title} was {reason.rstrip('.')}.")
    if verdict != "keep":
        node.fate = "void" if verdict == "void" else "off_direction"
        assert node.trial is not None
        trial = state.trials[node.trial - 1]
        trial.status, trial.detail = "void", reason if verdict == "void" else f"off its direction: {reason}"
        trial.fate = "wrong"
        state.save(trial)
        state.context.progress.done(f"trial {trial.number} cannot become best: {trial.detail}")


def risk_of(diff: str) -> str | None:
    """Why a person should read it before it runs."""
    lines = [line for line in diff.splitlines() if line[:1] in "+-" and line[:3] not in ("+++", "---")]
    text = "\n".join(lines)
    reasons = {
        f"it changes more than {_MOST_PLAIN_LINES} lines": len(lines) > _MOST_PLAIN_LINES,
        "it touches files, processes or the network": _OUTSIDE.search(text),
        "it touches evaluation": touches.EVALUATION.search(text),
        "it touches checkpoints": touches.CHECKPOINTS.search(text),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)
