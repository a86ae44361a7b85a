"""Launches an inference script once, under its supervisor."""

from dataclasses import dataclass
from typing import Any

from outpace.errors import UnobservableError
from outpace.job.variant import Variant
from outpace.redaction import without_known_secrets
from outpace.run.failures.failure import LaunchFailed
from outpace.run.launch import Launch, Limits
from outpace.run.places.place import Place
from outpace.verify.inference.evidence import Script
from outpace.workloads import helpers
from outpace.workloads.inference.plan import Plan, Slice
from outpace.workloads.inference.supervisor import RESULT

_MODE = helpers.in_our_python("outpace.workloads.inference.supervisor", inference=True)
_WITHOUT_FLAGS = "Python 3.9 or later without -I, -E or -S, and outside a container"


@dataclass(frozen=True)
class Ended:
    script: Script
    options: dict[str, Any]
    """The fields of a `Description`, if the plan asked for them."""
    imported_torch: bool
    trains: bool

    def require_inference(self) -> None:
        """Raise unless this run of the user's own command only ran models."""
        if self.trains:
            raise UnobservableError(
                "The job steps an optimizer, so it is not an inference script.",
                "Judge it with `--kind training`.",
            )
        if self.script.machine is None:
            seen = "imported torch but never called a" if self.imported_torch else "ran no torch"
            raise UnobservableError(
                f"The job {seen} model, so there is nothing to compare.",
                f"Give Outpace a command that calls a `torch.nn.Module`, in {_WITHOUT_FLAGS}. "
                "For a function of tensors use `--kind function`, and for a server "
                "`--kind serving`.",
            )


def run_once(
    place: Place, variant: Variant, limits: Limits, plan: Plan, part: Slice, known: list[str]
) -> Ended:
    """Run the variant on the slice. Files whose digests are `known` are not read."""
    plan = plan.model_copy(update={"slice": part})
    with Launch(place, variant, _MODE, limits) as launch:
        launch.advance(1)
        try:
            answer = helpers.ask(launch, "run", plan=plan.model_dump())
            helpers.ask(launch, "hand_over", changed=launch.changed_files(), known=known)
        except LaunchFailed as failure:
            if failure.cause == "out_of_time":
                failure.summary = "was still running when the time ran out"
            raise
        script = Script.model_validate_json(launch.read(RESULT) or b"")
    script.place = place.name
    script.printed = without_known_secrets(script.printed)
    for file in script.files.values():
        file.text = file.text and without_known_secrets(file.text)
    return Ended(script, **answer)


def data_files(place: Place, variant: Variant, limits: Limits, opened: list[str]) -> Slice:
    """Return the job's data files and their number of records, as its own machine sees them."""
    with Launch(place, variant, _MODE, limits) as launch:
        launch.advance(1)
        found = helpers.ask(launch, "data_files", opened=opened)
    return Slice(files=found["files"], all_records=found["records"])
