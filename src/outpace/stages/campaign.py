"""A run's trials so far, and what the search makes of them. All of it is rebuilt from the journal."""

from dataclasses import replace

from outpace.diagnose.diagnosis import Diagnosis
from outpace.experience.priors import Advised
from outpace.journal.records import Expectations, Offer, Trial
from outpace.search.space import Point, Space
from outpace.search.strategy import WORTH_A_TRIAL, Search
from outpace.stages.knowledge import Knowledge
from outpace.stages.menu import Menu
from outpace.stages.trials import Trials
from outpace.verify import timing
from outpace.workloads.context import Context
from outpace.workloads.seam import Workload

_MODELS_WEIGHT = 0.5


def confirmation_seconds(diagnosis: Diagnosis, pairs: int = min(timing.LOOKS)) -> float:
    """The finalist's audits and its pairs, with some room to spare. A 16-bit job is also audited in float32."""
    audits = 1 if not diagnosis.dtype else 2 if diagnosis.dtype == "float32" else 3
    return 1.2 * (pairs + 0.7 * audits) * diagnosis.pair_seconds


class Campaign:
    def __init__(self, context: Context, workload: Workload, diagnosis: Diagnosis) -> None:
        self.context, self.workload, self.diagnosis = context, workload, diagnosis
        self.trials = context.run.all("trial", Trial)
        self.notes: list[str] = []
        self.reopen()

    def reopen(self) -> None:
        """After the menu has changed."""
        self.menu = Menu.of(self.context.workspace.project, self.context.run)
        self.strategy: Search | None = None
        if self.menu.dimensions:
            space = Space(self.menu.dimensions)
            self.knowledge = Knowledge(self.context.run, self.menu, self.diagnosis, space)
            problem = self.knowledge.problem()
            problem = replace(problem, prior=Advised(problem.prior, space, self._expected_gains()))
            self.strategy = Search(problem, self.menu.options.trials, least_gain=WORTH_A_TRIAL)
            self.strategy.tell({}, self.knowledge.baseline_result)
            for trial in self.in_the_space():
                self.strategy.tell(self.menu.point_of(trial), self.knowledge.result(trial))

    def _expected_gains(self) -> list[tuple[Point, float, float]]:
        """The profile's estimates replace the catalogue's. A model's then count for half."""
        told = self.context.run.get("expectations", Expectations) or Expectations()
        gains = [(Point({patch.key: True}), gain, 1.0) for patch in self.menu.patches if (gain := patch.expected_gain)]
        gains += [(change, gain, _MODELS_WEIGHT) for change, gain in told.gains]
        return [entry for entry in gains if self.menu.holds(entry[0])]

    @property
    def runner(self) -> Trials:
        return Trials(self.context, self.workload, self.menu, self.diagnosis.machine.device == "cpu")

    @property
    def offers(self) -> list[Offer]:
        return self.context.run.all("offer", Offer)

    def in_the_space(self) -> list[Trial]:
        """A resume leaves out the settings that it no longer allows, and the refusals made under other terms."""
        return [
            trial
            for trial in self.trials
            if self.menu.holds(self.menu.point_of(trial))
            and (trial.fate not in ("wrong", "out_of_memory") or trial.terms == self.menu.options.terms)
        ]

    def finalists(self) -> list[Point]:
        """The points that beat the baseline, as the model ranks them."""
        leaders = self.strategy.leaders() if self.strategy else []
        return [point for point in leaders if point and (self.trial_of(point).speedup or 0) > 1 + timing.NO_CHANGE]

    def leader(self) -> Point:
        return next(iter(self.finalists()), {})

    def lead(self) -> float:
        return max((self.trial_of(point).speedup or 0 for point in self.finalists()), default=1 + timing.NO_CHANGE)

    def reserve(self, point: Point) -> float:
        """The time to keep for confirming: once there is a gain to lose, enough pairs to show it through the noise."""
        pairs = timing.pairs_to_show(self.lead(), self.diagnosis.noise) if self.finalists() else min(timing.LOOKS)
        return confirmation_seconds(self.diagnosis, pairs) * (1.7 if self.menu.starts_slowly(point) else 1)

    def trial_of(self, point: Point) -> Trial:
        return next(trial for trial in reversed(self.trials) if trial.settings == self.menu.choice(point))

    def record(self, trial: Trial) -> None:
        """A new trial, or a later word on an earlier one."""
        self.trials[trial.number - 1 : trial.number] = [trial]
        self.context.run.put("trial", trial, str(trial.number))
        if self.strategy and self.menu.holds(point := self.menu.point_of(trial)):
            self.strategy.tell(point, self.knowledge.result(trial))
            self.knowledge.store(self.in_the_space())
        self.context.progress.done(f"trial {trial.number}: {trial.label}: {trial.summary}")
