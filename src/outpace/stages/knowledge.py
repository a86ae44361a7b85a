"""Between a run and the search: a job as a profile, and its trials as results and experience."""

from outpace.diagnose.diagnosis import Diagnosis
from outpace.errors import OutpaceError
from outpace.experience import retrieval
from outpace.experience.bank import open_bank
from outpace.experience.study import Profile, Record, Study, identity
from outpace.journal.records import Trial
from outpace.journal.store import Run
from outpace.search.beliefs import Problem
from outpace.search.results import Result
from outpace.search.space import Space
from outpace.stages.menu import Menu

_STACKS = ("deepspeed", "trl", "lightning", "transformers")
# One pair of runs gives only a rough figure for the noise.
_LEAST_NOISE, _MOST_NOISE = 0.02, 0.08


class Knowledge:
    """A bank that cannot be used costs a note, never the run."""

    def __init__(self, run: Run, menu: Menu, diagnosis: Diagnosis, space: Space) -> None:
        self._menu, self._diagnosis, self._space = menu, diagnosis, space
        self._id = identity(run.id, run.started_at)
        self._cap = menu.options.memory_cap_bytes
        self.profile = _profile(diagnosis, self._cap, menu.job.kind)
        self.notes: list[str] = []

    def problem(self) -> Problem:
        seconds = self._diagnosis.trial_seconds
        try:
            with open_bank() as bank:
                return retrieval.problem(
                    self.profile, self._space, [] if self._menu.job.metric else bank.entries(but=self._id), seconds
                )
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
            without_effect=tuple(map(self._menu.leader_of, trial.without_effect)),
        )

    def store(self, trials: list[Trial]) -> None:
        if self._menu.job.metric:  # what helps one score says nothing of another job's speed
            return
        records = [Record.of(self._space, {}, self.baseline_result)]
        records += [
            Record.of(self._space, self._menu.point_of(trial), self.result(trial), trial.cause or "")
            for trial in trials
            if trial.fate not in ("machine_fault", "no_effect")
        ]
        try:
            with open_bank(write=True) as bank:
                bank.put([Study(id=self._id, name=_name(self.profile), profile=self.profile, records=records)])
        except OutpaceError as error:
            self.notes = [f"{error.cause} {error.next_step}"]


def _profile(diagnosis: Diagnosis, cap_bytes: int | None, kind: str) -> Profile:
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
        stack=next((stack for stack in _STACKS if stack in machine.versions), "torch") if kind == "training" else kind,
        versions=machine.versions,
        phase_shares=diagnosis.phase_shares,
        peak_bytes=diagnosis.peak_bytes or None,
        noise=min(max(diagnosis.noise, _LEAST_NOISE), _MOST_NOISE),
    )


def _name(profile: Profile) -> str:
    millions = (profile.parameters or 0) / 1e6
    size = f"{millions / 1000:.3g}B" if millions >= 999.5 else f"{millions:.3g}M"
    return f"{profile.stack}, {size} parameters, {profile.devices} x {profile.device}"[:80]
