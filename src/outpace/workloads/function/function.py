"""A function under judgement. A variant's command is the one word `file.py:name`."""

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
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.journal.records import Measurement, Options
from outpace.run.failure import LaunchFailed
from outpace.run.launch import Launch
from outpace.run.listener import Event
from outpace.units import duration, size
from outpace.verify import timing
from outpace.verify.evidence import Machine
from outpace.verify.functions import FunctionCase
from outpace.verify.verdict import Verdict
from outpace.workloads import helpers, pairing
from outpace.workloads.context import Context
from outpace.workloads.function.reference import Reference, fresh_seeds
from outpace.workloads.function.timing import TimedPair, timed_pair
from outpace.workloads.rulings import rule
from outpace.workloads.seam import Confirmation, Screening, Workload
from outpace.workloads.training import effects


class FunctionWork(Workload):
    def __init__(self, context: Context, job: Job, baseline: Variant, options: Options) -> None:
        super().__init__(context, job, baseline, options)
        assert job.function is not None
        self._wanted = job.function
        if not context.places.is_local:
            raise OutpaceError("A function is timed on this machine.", "Run Outpace on the node itself.")

    @contextlib.contextmanager
    def _started(self, variant: Variant, deadline: float | None = None, watched: bool = False) -> Iterator[Launch]:
        for entry in (" ".join(variant.command.words), self._wanted.inputs):
            file = entry.rpartition(":")[0]
            if not re.fullmatch(r".+\.py:[\w.]+", entry) or not (self._context.workspace.project / file).is_file():
                raise OutpaceError(f"{entry} does not name a function in a file.", "Write it as `file.py:name`.")
        mode = helpers.in_the_jobs_python(self._wanted.python, "functions")
        if watched:
            mode = replace(mode, watched_lines=tuple(variant.intent.lines.values()))
        with helpers.started(self._context, self._job, variant, mode, deadline) as launch:
            helpers.ask(launch, "prepare", inputs=self._wanted.inputs)
            yield launch

    def _look(self, launch: Launch, reference: Reference) -> Event:
        order = {"size": reference.timed.size, "seed": fresh_seeds(1)[0], "gradients": not reference.no_gradients}
        return helpers.ask(launch, "profile", **order) | {"sources": launch.sources()}

    @cached_property
    def _known(self) -> tuple[Reference, Event, Machine]:
        """Drawn afresh in each sitting, and never stored."""
        self._context.progress.doing("running the baseline at each size, and in float64")
        with self._context.spending("audit"), self._started(self._baseline) as launch:
            reference = Reference.of(launch, self._wanted)
            return reference, self._look(launch, reference), Machine.model_validate(helpers.ask(launch, "describe"))

    @property
    def machine(self) -> Machine:
        return self._known[2]

    @property
    def sources(self) -> list[str]:
        return list(self._known[1]["sources"])

    def _case(self, candidate: Variant) -> FunctionCase:
        reference, look, _ = self._known
        case = FunctionCase(terms=self._terms(candidate), no_gradients=reference.no_gradients)
        case.exact, case.baseline = all(rung.exact for rung in reference.rungs), reference.conduct
        case.baseline.dtypes, case.inputs_vary = look["dtypes"], reference.inputs_vary

        def launch() -> FunctionCase:
            try:
                with self._started(candidate) as running:
                    case.results, case.candidate = reference.beside(running)
                    case.peak_bytes = helpers.ask(running, "describe")["peak_bytes"]
                    with contextlib.suppress(LaunchFailed):  # not every kernel can run under a dispatch mode
                        order = {"size": reference.rungs[0].size, "seed": 0, "gradients": False}
                        case.candidate.dtypes = helpers.ask(running, "formats", **order)["dtypes"]
            except LaunchFailed as failure:
                if not failure.is_the_variants:
                    raise
                case.failure = failure.summary
            return case

        self._context.once("function", candidate.key, "audit", "checking the candidate at each size", launch)
        return self._context.run.require("function", FunctionCase, candidate.key).model_copy(
            update={"terms": case.terms}
        )

    def _pair(self, candidate: Variant, first: bool, deadline: float | None = None, watched: bool = False) -> TimedPair:
        reference, started = self._known[0], clock.now()
        order = [replace(self._baseline, sealed=candidate.sealed), candidate][:: -1 if first else 1]
        with (
            self._started(order[0], deadline, watched) as one,
            self._started(order[1], deadline, watched) as other,
        ):
            startup = (clock.now() - started) / 2
            if watched:
                self._require_effect(one if first else other, candidate)
            return timed_pair([one, other], reference.timed.size, not reference.no_gradients, first, startup)

    def _require_effect(self, launch: Launch, candidate: Variant) -> None:
        """Call the function once at the timed size, and raise NoEffect for a patch that took no part in that."""
        reference = self._known[0]
        helpers.ask(launch, "stock", size=reference.timed.size, seeds=fresh_seeds(1))
        helpers.ask(launch, "run", gradients=not reference.no_gradients)
        effects.require_patches(launch, candidate)

    def examine(self) -> tuple[Diagnosis, Verdict]:
        case, started = self._case(self._baseline), clock.now()
        self._context.once(
            "pair", "doctor", "doctor", "timing the baseline against itself", lambda: self._pair(self._baseline, False)
        )
        pair = self._context.run.require("pair", TimedPair, "doctor")
        seconds, spent = (
            timing.update_seconds(pair, pair.baseline),
            max(clock.now() - started, 3 * pair.baseline.startup_seconds),
        )
        facts = [
            ("Call", f"{duration(seconds)} at size {self._known[0].timed.size:,}"),
            ("Roofline", self._roofline(seconds)),
        ]
        diagnosis = Diagnosis.of_other_work(self.machine, seconds, timing.noise(pair), spent, spent, facts)
        diagnosis.peak_bytes = pair.baseline.peak_bytes
        return diagnosis, rule(self._context.run, case, "baseline")

    def _roofline(self, seconds: float) -> str:
        """The reference's matrix products at the measured peak, or its inputs and outputs moved once."""
        look = self._known[1]
        computing = look["flops"] / look["peak_flops"] if look["flops"] else 0.0
        moving = look["bytes"] / look["peak_bytes_per_second"]
        return f"{max(computing, moving) / seconds:.1%} of the {'arithmetic' if computing > moving else 'memory'} bound"

    def profile(self, subject: Variant, trace: Path | None = None) -> tuple[Profile, Scene]:
        look = self._known[1]
        if subject.key != self._baseline.key:
            with self._context.spending("profile"), self._started(subject) as launch:
                look = self._look(launch, self._known[0])
        whole = sum(look["lines"].values()) or 1.0
        shares = {place: seconds / whole for place, seconds in look["lines"].items()}
        lines = [Share(name=place, share=share, place=place) for place, share in shares.items() if share >= 0.01]
        profile = Profile(
            update_seconds=whole, phase_shares={"forward": 1.0}, lines=sorted(lines, key=lambda s: -s.share)
        )
        major, minor = map(int, re.findall(r"\d+", self.machine.versions["torch"])[:2])
        known = {"device": self.machine.device, "torch_version": (major, minor), "entry": subject.command.words[0]}
        return profile, Scene.model_validate({**known, "active": list(shares), "line_shares": shares})

    def screen(self, candidate: Variant, lead: float, deadline: float) -> Screening:
        with self._context.spending("trial"):
            pair = self._pair(candidate, random.random() < 0.5, deadline, watched=bool(candidate.files))
        return Screening(timing.pair_speedup(pair), pair.candidate.peak_bytes, looks_same=False)

    def verify(self, candidate: Variant) -> Verdict:
        return rule(self._context.run, self._case(candidate), candidate.key)

    def confirm(self, candidate: Variant) -> Confirmation:
        case = self._case(candidate)

        def next_pair() -> float:
            key, first = (
                f"{candidate.key}/{len(case.pairs) + 1}",
                pairing.candidate_goes_first([p.candidate_first for p in case.pairs]),
            )
            activity = f"timing fresh pair {len(case.pairs) + 1}"
            self._context.once("pair", key, "confirmation", activity, lambda: self._pair(candidate, first))
            pair = self._context.run.require("pair", TimedPair, key)
            case.pairs.append(pair)
            case.sample_errors.append(pair.sample_error)
            return timing.pair_speedup(pair)

        speedups = pairing.until_settled(self._context, next_pair)
        verdict = rule(self._context.run, case, candidate.key)
        return Confirmation(
            verdict, case.speedup, self._measured(case) if speedups else None, timing.is_settled(speedups)
        )

    def _measured(self, case: FunctionCase) -> Measurement:
        sides = [[(pair, getattr(pair, side)) for pair in case.pairs] for side in ("baseline", "candidate")]
        before, after = (statistics.geometric_mean(timing.update_seconds(*entry) for entry in side) for side in sides)
        ours, theirs = (max(timed.peak_bytes for _, timed in side) for side in sides)
        rows = [
            (f"A call at size {self._known[0].timed.size:,}", duration(before), duration(after)),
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
