"""A run's candidates as training data."""

from typing import Any

from outpace.errors import OutpaceError
from outpace.journal import tables
from outpace.journal.store import Run


def examples_of(run: Run) -> list[dict[str, Any]]:
    """Return an example for each candidate: what was known, what changed, and the result."""
    if not run.has(tables.COURSE):
        raise OutpaceError("The latest run is not one of `evolve`.", "Run `outpace evolve` first.")
    job = run.require(tables.SETUP).job
    directions = run.all(tables.DIRECTIONS)
    nodes = run.all(tables.NODES)
    examples = []
    for node in nodes:
        direction = directions[node.direction - 1]
        parent = nodes[node.parent - 1] if node.parent else None
        base = parent.choice if parent else direction.start
        context = {
            "kind": job.kind,
            "command": job.command,
            "direction": direction.title,
            "hypothesis": node.hypothesis,
        }
        context_of_tree = {
            "parent": node.parent,
            "base": base,
            "base_speedups": parent.speedups if parent else direction.start_speedups,
        }
        added = {name: value for name, value in node.choice.items() if base.get(name) != value}
        change = {
            "title": node.title,
            "source": direction.source,
            "settings": added,
            "diff": node.diff,
        }
        verdict = node.model_dump(include={"fate", "speedups", "score", "detail"})
        examples.append(
            {
                "format": 1,
                "version": node.number,
                "context": context | context_of_tree,
                "change": change,
                "verdict": verdict,
            }
        )
    return examples
