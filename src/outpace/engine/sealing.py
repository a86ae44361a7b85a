"""Decides whether code that a model wrote runs sealed from the user's keys and network."""

from outpace.errors import OutpaceError
from outpace.journal import tables
from outpace.run.workspace import Workspace
from outpace.workloads.context import Context
from outpace.workloads.workload import Workload

_UNSEALED = "Code that a model wrote would run with your network, and could read your keys."


def require_seal(workspace: Workspace, trusted: bool, problem: str | None = None) -> bool:
    """Return whether written code runs sealed, or raise if it cannot run at all.

    Running it unsealed takes the user's consent. `problem` says why the job fails when sealed.
    """
    problem = problem if workspace.can_seal() else "Neither bubblewrap nor Landlock is in force."
    if problem and not (trusted or workspace.consents(f"{problem} {_UNSEALED}")):
        raise OutpaceError(
            f"{problem} {_UNSEALED}",
            "Install bubblewrap 0.11, or accept that with --trust-patches.",
        )
    return problem is None


def seal(context: Context, workload: Workload) -> None:
    """Try the job sealed, and store in the setup whether written code will run sealed.

    Without this launch, a job that needs the network or keys would make every patch look broken.
    """
    failure = workload.failure_when_sealed() if context.workspace.can_seal() else None
    setup = context.run.require(tables.SETUP)
    problem = failure and f"Without network and keys, the job {failure.rstrip('.')}."
    setup.sealed = require_seal(context.workspace, setup.options.trust_patches, problem)
    setup.options.trust_patches |= not setup.sealed
    context.run.put(tables.SETUP, setup)
