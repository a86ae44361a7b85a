"""Runs and judges a function. A variant's command is the one word `file.py:name`."""

import contextlib
import random
import re
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from outpace import clock
from outpace.diagnose.diagnosis import Diagnosis
from outpace.diagnose.profile import Profile, Scene, Share
from outpace.errors import OutpaceError
from outpace.job.kinds import Function
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.journal import tables
from outpace.journal.records import Measurement, Options
from outpace.journal.tables import Table
from outpace.run.failures.failure import LaunchFailed
from outpace.run.launch import Launch
from outpace.run.listener import Event
from outpace.units import duration, size
from outpace.verify import timing
from outpace.verify.evidence import Machine
from outpace.verify.functions import FunctionCase
from outpace.verify.verdict import Verdict
from outpace.workloads import helpers
from outpace.workloads.context import Context
from outpace.workloads.function.reference import Reference, fresh_seeds
from outpace.workloads.function.timing import TimedPair, timed_pair
from outpace.workloads.training import effects
from outpace.workloads.verdicts import judge_and_store
from outpace.workloads.workload import Confirmation, Screening, Workload

_CASES = Table("function", FunctionCase)
_PAIRS = Table("pair", TimedPair)


class FunctionWork(Workload[TimedPair]):
    subject = "PyTorch function"
    compared = "outputs and gradients on fresh inputs"
    section_type = Function
    case_type = FunctionCase
    waivable = ("data", "outputs", "gradients")
    pair_table = _PAIRS

    def __init__(self, context: Context, job: Job, baseline: Variant, options: Options) -> None:
        super().__init__(context, job, baseline, options)
        assert job.function is not None
        self._wanted = job.function
        if not context.places.is_local:
            raise OutpaceError(
                "A function is timed on this machine.", "Run Outpace on the node itself."
            )

    @contextlib.contextmanager
    def _started(
        self, variant: Variant, deadline: float | None = None, watched: bool = False
    ) -> Iterator[Launch]:
        for entry in (" ".join(variant.command.words), self._wanted.inputs):
            file = entry.rpartition(":")[0]
            if (
                not re.fullmatch(r".+\.py:[\w.]+", entry)
                or not (self._context.workspace.project / file).is_file()
            ):
                raise OutpaceError(
                    f"{entry} does not name a function in a file.", "Write it as `file.py:name`."
                )
        mode = helpers.in_the_jobs_python(self._wanted.python, "functions")
        if watched:
            mode = replace(mode, watched_lines=tuple(variant.intent.lines.values()))
        with helpers.started(self._context, self._job, variant, mode, deadline) as launch:
            helpers.ask(launch, "prepare", inputs=self._wanted.inputs)
            yield launch

    def _profile_call(self, launch: Launch, reference: Reference) -> Event:
        order = {
            "size": reference.timed.size,
            "seed": fresh_seeds(1)[0],
            "gradients": not reference.no_gradients,
        }
        return helpers.ask(launch, "profile", **order) | {"sources": launch.sources()}

    @cached_property
    def _baseline_facts(self) -> tuple[Reference, Event, Machine]:
        """The baseline's results, its profile and its machine.

        The seeds are drawn afresh in each invocation, and the results are never stored.
        """
        self._context.progress.doing("running the baseline at each size, and in float64")
        with self._context.spending("audit"), self._started(self._baseline) as launch:
            reference = Reference.of(launch, self._wanted)
            return (
                reference,
                self._profile_call(launch, reference),
                Machine.model_validate(helpers.ask(launch, "describe")),
            )

    @property
    def machine(self) -> Machine:
        return self._baseline_facts[2]

    @property
    def sources(self) -> list[str]:
        return list(self._baseline_facts[1]["sources"])

    def _case(self, candidate: Variant) -> FunctionCase:
        reference, profiled, _ = self._baseline_facts
        case = FunctionCase(terms=self._terms(candidate), no_gradients=reference.no_gradients)
        case.exact = all(run.exact for run in reference.runs)
        case.baseline = reference.behaviour
        case.baseline.dtypes = profiled["dtypes"]
        case.inputs_vary = reference.inputs_vary

        def launch() -> FunctionCase:
            try:
                with self._started(candidate) as running:
                    case.results, case.candidate = reference.compare(running)
                    case.peak_bytes = helpers.ask(running, "describe")["peak_bytes"]
                    # Not every kernel can run under a dispatch mode.
                    with contextlib.suppress(LaunchFailed):
                        order = {"size": reference.runs[0].size, "seed": 0, "gradients": False}
                        case.candidate.dtypes = helpers.ask(running, "formats", **order)["dtypes"]
            except LaunchFailed as failure:
                if not failure.is_the_variants:
                    raise
                case.failure = failure.summary
            return case

        stored = self._context.collect(
            _CASES, candidate.key, "audit", "checking the candidate at each size", launch
        )
        return stored.model_copy(update={"terms": case.terms})

    def _pair(
        self, candidate: Variant, first: bool, deadline: float | None = None, watched: bool = False
    ) -> TimedPair:
        reference = self._baseline_facts[0]
        started = clock.now()
        baseline = replace(self._baseline, sealed=candidate.sealed)
        order = [candidate, baseline] if first else [baseline, candidate]
        with (
            self._started(order[0], deadline, watched) as one,
            self._started(order[1], deadline, watched) as other,
        ):
            startup = (clock.now() - started) / 2
            if watched:
                self._require_effect(one if first else other, candidate)
            return timed_pair(
                [one, other], reference.timed.size, not reference.no_gradients, first, startup
            )

    def _require_effect(self, launch: Launch, candidate: Variant) -> None:
        """Call the function once at the timed size, and raise NoEffect if a patch did not run."""
        reference = self._baseline_facts[0]
        helpers.ask(launch, "stock", size=reference.timed.size, seeds=fresh_seeds(1))
        helpers.ask(launch, "run", gradients=not reference.no_gradients)
        effects.require_patches(launch, candidate)

    def examine(self) -> tuple[Diagnosis, Verdict]:
        case = self._case(self._baseline)
        started = clock.now()
        pair = self._context.collect(
            _PAIRS,
            "doctor",
            "doctor",
            "timing the baseline against itself",
            lambda: self._pair(self._baseline, False),
        )
        seconds = timing.update_seconds(pair, pair.baseline)
        spent = max(clock.now() - started, 3 * pair.baseline.startup_seconds)
        facts = [
            ("Call", f"{duration(seconds)} at size {self._baseline_facts[0].timed.size:,}"),
            ("Roofline", self._roofline(seconds)),
        ]
        diagnosis = Diagnosis.of_other_work(
            self.machine, seconds, timing.noise(pair), spent, spent, facts
        )
        diagnosis.peak_bytes = pair.baseline.peak_bytes
        return diagnosis, judge_and_store(self._context.run, case, tables.BASELINE)

    def _roofline(self, seconds: float) -> str:
        """Describe the least possible time of a call, as a share of `seconds`.

        That is the time of the baseline's matrix products at the measured peak, or of moving its
        inputs and outputs once, whichever is longer.
        """
        profiled = self._baseline_facts[1]
        computing = profiled["flops"] / profiled["peak_flops"] if profiled["flops"] else 0.0
        moving = profiled["bytes"] / profiled["peak_bytes_per_second"]
        bound = "arithmetic" if computing > moving else "memory"
        return f"{max(computing, moving) / seconds:.1%} of the {bound} bound"

    def profile(self, subject: Variant, trace: Path | None = None) -> tuple[Profile, Scene]:
        profiled = self._baseline_facts[1]
        if subject.key != self._baseline.key:
            with self._context.spending("profile"), self._started(subject) as launch:
                profiled = self._profile_call(launch, self._baseline_facts[0])
        whole = sum(profiled["lines"].values()) or 1.0
        shares = {location: seconds / whole for location, seconds in profiled["lines"].items()}
        lines = [
            Share(name=location, share=share, location=location)
            for location, share in shares.items()
            if share >= 0.01
        ]
        profile = Profile(
            update_seconds=whole,
            phase_shares={"forward": 1.0},
            lines=sorted(lines, key=lambda s: -s.share),
        )
        major, minor = map(int, re.findall(r"\d+", self.machine.versions["torch"])[:2])
        known = {
            "device": self.machine.device,
            "torch_version": (major, minor),
            "entry": subject.command.words[0],
        }
        return profile, Scene.model_validate(
            {**known, "active": list(shares), "line_shares": shares}
        )

    def screen(self, candidate: Variant, lead: float, deadline: float) -> Screening:
        with self._context.spending("trial"):
            pair = self._pair(
                candidate, random.random() < 0.5, deadline, watched=bool(candidate.files)
            )
        return Screening(timing.pair_speedup(pair), pair.candidate.peak_bytes, looks_same=False)

    def verify(self, candidate: Variant) -> Verdict:
        return judge_and_store(self._context.run, self._case(candidate), candidate.key)

    def run_pair(self, candidate: Variant, number: int, candidate_first: bool) -> TimedPair:
        return self._pair(candidate, candidate_first)

    def gain_of(self, candidate: Variant, pair: TimedPair) -> float:
        return timing.pair_speedup(pair)

    def conclude(self, candidate: Variant, pairs: list[TimedPair], settled: bool) -> Confirmation:
        case = self._case(candidate)
        case.pairs = list(pairs)
        case.sample_errors = [pair.sample_error for pair in pairs]
        verdict = judge_and_store(self._context.run, case, candidate.key)
        return Confirmation(verdict, case.speedup, self._measured(case) if pairs else None, settled)

    def _measured(self, case: FunctionCase) -> Measurement:
        sides = [
            [(pair, getattr(pair, side)) for pair in case.pairs]
            for side in ("baseline", "candidate")
        ]
        before, after = (
            statistics.geometric_mean(timing.update_seconds(*entry) for entry in side)
            for side in sides
        )
        ours, theirs = (max(timed.peak_bytes for _, timed in side) for side in sides)
        rows = [
            (
                f"A call at size {self._baseline_facts[0].timed.size:,}",
                duration(before),
                duration(after),
            ),
            ("Roofline", self._roofline(before), self._roofline(after)),
            ("Peak memory", size(ours), size(theirs)),
        ]
        speedups = [timing.pair_speedup(pair) for pair in case.pairs]
        return Measurement.of_other_work("a call", speedups, (before, after), (ours, theirs), rows)

    def failure_when_sealed(self) -> str | None:
        try:
            with self._started(replace(self._baseline, sealed=True)):
                return None
        except LaunchFailed as failure:
            if not failure.is_the_variants:
                raise
            return failure.summary
