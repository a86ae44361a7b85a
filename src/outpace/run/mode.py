"""What the probe does in one launch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Mode:
    """What the probe does. The default is a timed run."""

    audit: bool = False
    describe: bool = False
    perturbation: float = 0.0
    fixed_random: bool = False
    steering: dict[str, float] | None = None
    """Step with seeded gradients in place of the real ones. It gives their size for each shape of parameter."""
    lifted: bool = False
    """Compute in float32 what the job computes in 16 bits."""
    lifted_casts: bool = False
    """Also make the job's own casts give float32, which a model with 16-bit weights needs."""
    rehearse: bool = False
    """Bring evaluation and saving forward."""
    resume_from: str | None = None
    memory_limit_bytes: int | None = None
    """For a job on the CPU."""
    device_limit_bytes: int | None = None
    """For a job on an accelerator."""
    profile: bool = False
    trace_modules: bool = False
    """In a profile, from the start."""
    prefix: tuple[str, ...] = ()
    """A program of ours that gets the command as its arguments."""
    watched_lines: tuple[dict[str, list[int]], ...] = ()
    """For each patch, by file: the lines of which the probe is to see one run."""
    count_updates: bool = False
    observe: bool = True
    """False for a command that is only run in the workspace, such as the user's tests."""
