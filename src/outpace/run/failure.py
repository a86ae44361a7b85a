"""Says why a launch did not reach the update that it was sent to."""

import re
from collections.abc import Mapping
from typing import Literal

from outpace.errors import JobError, OutpaceError, UnobservableError
from outpace.redaction import redact
from outpace.run import triage
from outpace.run.refusals import REFUSAL
from outpace.units import count

Cause = Literal["missing", "crashed", "hung", "ended", "out_of_time", "probe", "lost"]

FATAL = re.compile(r"out of memory|can't allocate memory|NCCL error|collective operation timeout", re.I)
_ERROR_LINE = re.compile(r"^(?:\[rank\d+\]: *)?((?:[\w.]*(?:Error|Exception)\b|\S+: error:).*)$", re.MULTILINE)
_REFUSED_WRITE = re.compile(r"Read-only file system|Permission denied|readonly database")
_MARKER = 'getattr(torch, "outpace_update", lambda model: None)(model)'


class LaunchFailed(Exception):
    def __init__(
        self, cause: Cause, detail: str, output: str = "", notes: Mapping[str, str] | None = None, updates: int = 0
    ) -> None:
        self.cause = cause
        self.output = "\n".join(line[:300] for line in redact(output.replace("\r", "\n")).split("\n") if line.strip())
        self.notes = notes or {}
        self.updates = updates
        self.variant_key = ""
        self.reading = triage.read(f"{output}\n{detail}")
        self.reading.machine_fault |= cause == "lost"
        errors = [line for line in _ERROR_LINE.findall(self.output) if "ChildFailedError" not in line]
        errors = [
            line for line in errors if "CalledProcessError" not in line
        ] or errors  # a launcher's, after its job's
        if self.reading.cause not in ("unknown", "killed"):  # the root cause, which other errors may follow
            errors.append(self.reading.log.partition("\n")[0][:300])
        self.summary = f"{detail}: {errors[-1]}" if errors and cause == "crashed" else detail
        super().__init__(self.summary)

    @property
    def was_cut_short(self) -> bool:
        return self.cause in ("out_of_time", "lost")

    @property
    def is_the_variants(self) -> bool:
        """Rather than the machine's or the budget's, which say nothing of it."""
        return self.cause not in ("out_of_time", "missing") and not self.reading.machine_fault

    def as_error(self, needed_updates: int) -> OutpaceError:
        """For the user's own command, whose failure ends the run."""
        tail = self.relevant_output()
        if self.cause == "missing":
            return OutpaceError(f"The command {self.summary}.", "Check its spelling, and activate its environment.")
        if self.cause == "lost":
            return JobError(f"The job {self.summary}, several times.", "Go on with --resume when the machine is well.")
        if self.cause == "probe":
            return UnobservableError(f"The job {self.summary}.", "Please report this to Outpace's maintainers.", tail)
        if self.cause == "crashed":
            step = "Make the command run by itself in this folder, then try again."
            if _REFUSED_WRITE.search(self.output):
                step = (
                    "A trial may not write outside its workspace. Give the job a relative output folder or, "
                    "with bubblewrap, list the folder under `outputs` in outpace.yaml."
                )
            if re.search("No space left on device|Disk quota exceeded", self.output):
                step = "Make room in TMPDIR, where trials write, or point it at a larger disk."
            if REFUSAL in self.output or "Invalid --time specification" in self.output:
                step = "A trial may not submit jobs or log in to other machines. Launch through `srun` or `sbatch`."
            return JobError(f"The job {self.summary.rstrip('.')}.", step, tail)
        if self.cause == "ended" and self.updates:
            return UnobservableError(
                f"The job ended after {count(self.updates, 'update')}, and Outpace needs {needed_updates}.",
                "Give it more steps or epochs. Outpace ends each trial by itself.",
            )
        if self.cause == "ended" or ("backward" in self.notes and not self.updates):
            cause, step = self._why_unseen()
            return UnobservableError(f"The job {self.summary}: {cause}.", step, tail)
        if self.cause == "out_of_time" and self.updates:
            return UnobservableError(f"The job {self.summary}.", "Raise --time.")
        step = "Check that it does not wait for input or another node. If it is only slow, raise "
        limit = "--time." if self.cause == "out_of_time" else "`timeout` in outpace.yaml."
        return JobError(f"The job {self.summary}.", step + limit, tail)

    def _why_unseen(self) -> tuple[str, str]:
        if "backward" in self.notes:
            return (
                "it computed gradients but never stepped a torch optimizer",
                f"If it changes its weights by hand, add this line just after it does: {_MARKER}",
            )
        if "torch" in self.notes:
            return "it imported torch but never stepped an optimizer", "Give Outpace the command that trains."
        if "python" in self.notes:
            return "it never imported torch", "Give Outpace the command that trains."
        return (
            "no Python process loaded the probe",
            "Run Python 3.9 or later directly, without -I, -E or -S, a container or a new PYTHONPATH.",
        )

    def relevant_output(self) -> str:
        """torchrun ends with a long summary of its own, after the worker's error."""
        lines = self.output.split("\n")
        summary = next((i for i, line in enumerate(lines) if "elastic/multiprocessing/api.py" in line), 0)
        return "\n".join(lines[: summary or None][-12:])
