"""Checks that the baseline repeats, without which nothing can be compared with it."""

from dataclasses import replace

from outpace.errors import UnobservableError
from outpace.job.variant import Variant
from outpace.verify import steering, targets
from outpace.verify.case import Case, Runs, Terms
from outpace.verify.checks import execution, workload
from outpace.verify.evidence import Audit
from outpace.verify.tolerance import FACTOR
from outpace.workloads.training.collector import FREE, Collector
from outpace.workloads.training.stored import AUDITS


def require_repeatable(collector: Collector, variant: Variant, runs: Runs) -> None:
    """Raise unless the perturbed run had the baseline's first weights and its data.

    Other data is accepted if the model chose it itself.
    """
    again = Case(replace(runs, candidate=runs.perturbed), Terms())
    if diverged := execution.first_non_finite(runs.baseline):
        raise UnobservableError(f"In the baseline, {diverged}.", "Fix that first.")
    # A run that was perturbed at a candidate's lower precision starts too far off to say.
    if again.real.unit == runs.unit and (difference := _unrepeated(collector, variant, again)):
        raise UnobservableError(
            "The job does not repeat, so nothing can be checked against it. "
            f"In a second run: {difference}.",
            "Seed whatever draws from the clock or the operating system, "
            "such as `random.Random()`.",
        )


def _unrepeated(collector: Collector, variant: Variant, again: Case) -> str | None:
    """Describe what the perturbed run did differently, unless its weights were the cause."""
    runs = again.real
    if (model := workload.model(again)).status == "fail":
        return model.detail
    if (data := workload.data(again)).status == "fail":
        twice = _steered_twice(collector, variant, runs.baseline)
        return None if twice and steering.have_the_same_data(*twice) else data.detail
    # Later targets may come from a model that has drifted.
    allowed = 100 * FACTOR * runs.unit
    if targets.first_difference(runs.baseline, runs.perturbed, allowed) == 1:
        twice = _steered_twice(collector, variant, runs.baseline)
        if twice and targets.first_difference(*twice, allowed):
            return "the loss gets other labels or targets"
    return None


def _steered_twice(
    collector: Collector, variant: Variant, baseline: Audit
) -> tuple[Audit, Audit] | None:
    """Return two steered audits of the baseline, or None if it cannot be steered."""
    mode = replace(FREE, steering=steering.gradient_sizes(baseline, baseline))
    if not mode.steering:
        return None
    first, second = (
        collector.reader.read(collector.audit(variant, mode, repeat=n), AUDITS)
        for n in (False, True)
    )
    return None if first.failure or second.failure else (first, second)
