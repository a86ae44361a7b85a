"""Asks a timed launch whether its variant's changes took effect, and refuses a pair if not."""

import contextlib
import json
from dataclasses import replace

from outpace.job import arrival
from outpace.job.variant import Intent, Variant
from outpace.probe.settings.received import STARTED
from outpace.run.failures.failure import LaunchFailed
from outpace.run.launch import Launch
from outpace.verify.evidence import Pair
from outpace.verify.received import Received


class NoEffect(LaunchFailed):
    """A launch in which some changes took no effect, so that it says nothing about them."""

    def __init__(self, changes: dict[str, str], output: str = "") -> None:
        super().__init__("ended", "; ".join(changes.values()))
        self.output = output
        self.changes = changes


def received(launch: Launch, variant: Variant) -> Received:
    answers = launch.ask("received", **arrival.question(variant.intent))
    return arrival.received(variant.intent, answers, _started(launch))


def not_run(launch: Launch, variant: Variant) -> list[str]:
    """Stop the probe's watching, and return the patches of which it has seen no line run."""
    seen = {number for answer in launch.ask("stop_watching") for number in answer["patches"]}
    return [name for number, name in enumerate(variant.intent.lines) if number not in seen]


def require(candidate: Variant, pair: Pair) -> None:
    """Raise NoEffect unless each of the candidate's changes reached the job and ran."""
    if pair.candidate.received is not None:  # an earlier release did not look
        before = pair.baseline.received or Received()
        if changes := arrival.without_effect(candidate.intent, before, pair.candidate.received):
            raise NoEffect(changes)


def require_patches(launch: Launch, candidate: Variant) -> None:
    """Raise NoEffect unless each patch has run by now, in a launch that takes no settings."""
    intent = replace(candidate.intent, choice={})
    compiled = launch.ask("received", **arrival.question(Intent()))[0]["compiled"]
    seen = Received(not_run=not_run(launch, candidate), compiled=compiled)
    if changes := arrival.without_effect(intent, Received(), seen):
        raise NoEffect(changes)


def explained(failure: LaunchFailed, launch: Launch, variant: Variant) -> LaunchFailed:
    """Return NoEffect in place of a failure that a wrapper caused by refusing a flag."""
    is_early = (
        failure.cause in ("crashed", "ended") and failure.is_the_variants and not launch.update
    )
    changes = arrival.stopped_before_the_job(variant.intent, _started(launch)) if is_early else {}
    return NoEffect(changes, failure.output) if changes else failure


def _started(launch: Launch) -> list[list[str]]:
    """Return the arguments of each Python process that the launch has started so far."""
    found = []
    for line in (launch.read(STARTED) or b"").splitlines():
        with contextlib.suppress(ValueError):  # a process may be writing it
            found.append(json.loads(line) or [""])
    return found
