"""Between a run and the search: a job as a space and a profile, and its trials as results and experience."""

import math
from dataclasses import replace

from outpace.diagnose.diagnosis import Diagnosis
from outpace.errors import OutpaceError
from outpace.experience import catalogue, retrieval
from outpace.experience.bank import open_bank
from outpace.experience.study import Profile, Record, Study, identity
from outpace.job.spec import Job
from outpace.journal.records import Options, Setup, Trial
from outpace.journal.store import Run
from outpace.search.beliefs import Problem
from outpace.search.results import Result
from outpace.search.space import Dimension, Point, Space
from outpace.verify.verdict import within

_STACKS = ("deepspeed", "trl", "lightning", "transformers")
# One pair of runs gives only a rough figure for the noise.
_LEAST_NOISE, _MOST_NOISE = 0.02, 0.08


def dimensions(job: Job, options: Options) -> list[Dimension]:
    found, taken = [], set[str]()
    for name, setting in job.settings.items():
        values = [v for v in dict.fromkeys(setting.values) if v != setting.current and job.completed({name: v})]
        if values and (setting.level == "rounding" or within(setting.level, options.allow)):
            spellings = [setting.mechanism] if setting.mechanism else [name, setting.spelling]
            dimension = catalogue.dimension(name, [setting.current, *values], spellings, taken)
            slow = setting.slow_start or (dimension.known and catalogue.mechanisms()[dimension.key].slow_start)
            found.append(replace(dimension, slow_start=slow, when=dict(setting.when)))
    return _reachable(found, job)


def _reachable(found: list[Dimension], job: Job) -> list[Dimension]:
    """A condition on a setting that stays as it is either always holds or never does."""
    names = {dimension.name for dimension in found}
    kept = [d for d in found if all(n in names or job.settings[n].current == v for n, v in d.when.items())]
    if len(kept) < len(found):
        return _reachable(kept, job)
    return [replace(d, when={name: value for name, value in d.when.items() if name in names}) for d in kept]


def planned_trials(job: Job, options: Options) -> int:
    """About how many the search makes before it expects no more gain."""
    sizes = [len(dimension.values) for dimension in dimensions(job, options)]
    return min(options.trials, math.prod(sizes) - 1, sum(sizes) - len(sizes) + 2)


def point_of(job: Job, trial: Trial) -> Point:
    return {name: value for name, value in trial.settings.items() if not job.settings[name].balances}


class Knowledge:
    """A bank that cannot be used costs a note, never the run."""

    def __init__(self, run: Run, setup: Setup, diagnosis: Diagnosis, space: Space) -> None:
        self._job, self._diagnosis, self._space = setup.job, diagnosis, space
        self._id = identity(run.id, run.started_at)
        self._cap = setup.options.memory_cap_bytes
        self.profile = _profile(diagnosis, self._cap)
        self.notes: list[str] = []

    def problem(self) -> Problem:
        seconds = self._diagnosis.trial_seconds
        try:
            with open_bank() as bank:
                return retrieval.problem(self.profile, self._space, bank.entries(but=self._id), seconds)
        except OutpaceError as error:
            self.notes = [f"{error.cause} {error.next_step}"]
        return retrieval.problem(self.profile, self._space, [], seconds)

    @property
    def baseline_result(self) -> Result:
        peak = self._diagnosis.peak_bytes
        fits = not self._cap or peak <= self._cap
        return Result(fate="ran" if fits else "out_of_memory", speed=1.0, peak_bytes=peak or None)

    def result(self, trial: Trial) -> Result:
        """The cap may have changed since the trial, on a resume."""
        fate = trial.fate
        if fate in ("ran", "out_of_memory") and trial.peak_bytes and trial.speedup:
            fate = "out_of_memory" if self._cap and trial.peak_bytes > self._cap else "ran"
        return Result(
            fate=fate,
            speed=trial.speedup,
            peak_bytes=trial.peak_bytes or None,
            needed_bytes=trial.needed_bytes,
            seconds=trial.seconds or None,
            verified=trial.verified,
        )

    def store(self, trials: list[Trial]) -> None:
        records = [Record.of(self._space, {}, self.baseline_result)]
        records += [
            Record.of(self._space, point_of(self._job, trial), self.result(trial), trial.cause or "")
            for trial in trials
            if trial.fate != "machine_fault"
        ]
        try:
            with open_bank(write=True) as bank:
                bank.put([Study(id=self._id, name=_name(self.profile), profile=self.profile, records=records)])
        except OutpaceError as error:
            self.notes = [f"{error.cause} {error.next_step}"]


def _profile(diagnosis: Diagnosis, cap_bytes: int | None) -> Profile:
    machine, tokens = diagnosis.machine, diagnosis.tokens_per_second
    return Profile(
        device=machine.device_name.upper().replace("/", " "),
        on_cpu=machine.device == "cpu",
        devices=machine.ranks,
        capacity_bytes=min(filter(None, [cap_bytes, machine.memory_bytes]), default=None),
        parameters=diagnosis.parameters or None,
        sequence_length=round(tokens / diagnosis.samples_per_second) or None if tokens else None,
        global_batch=round(diagnosis.samples_per_second * diagnosis.update_seconds) or None,
        dtype=diagnosis.dtype,
        stack=next((stack for stack in _STACKS if stack in machine.versions), "torch"),
        versions=machine.versions,
        phase_shares=diagnosis.phase_shares,
        peak_bytes=diagnosis.peak_bytes or None,
        noise=min(max(diagnosis.noise, _LEAST_NOISE), _MOST_NOISE),
    )


def _name(profile: Profile) -> str:
    millions = (profile.parameters or 0) / 1e6
    size = f"{millions / 1000:.3g}B" if millions >= 999.5 else f"{millions:.3g}M"
    return f"{profile.stack}, {size} parameters, {profile.devices} x {profile.device}"[:80]
