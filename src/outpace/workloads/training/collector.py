"""Gets each piece of evidence about a training job: from the journal if it is there, else by launching."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import psutil
from pydantic import BaseModel

from outpace.job.spec import Job
from outpace.job.variant import Variant, sha256
from outpace.run.failure import LaunchFailed
from outpace.run.launch import Limits
from outpace.run.mode import Mode
from outpace.run.place import Place
from outpace.units import parse_seconds
from outpace.verify import timing
from outpace.verify.case import RULES
from outpace.verify.evidence import Audit, Machine, Pair, Tests, Timed
from outpace.workloads.context import Context
from outpace.workloads.pairing import candidate_goes_first
from outpace.workloads.training import audits
from outpace.workloads.training.dossier import Archive, Exhibit
from outpace.workloads.training.pairs import Pairing, Screen
from outpace.workloads.training.plan import Plan
from outpace.workloads.training.profiles import Profiles

FREE = Mode(audit=True)
"""An audit of the job as it runs by itself."""


class Collector:
    """Raises LaunchFailed when the baseline fails or the time runs out."""

    def __init__(self, context: Context, job: Job, baseline: Variant, updates: int | None) -> None:
        self.archive = Archive(context.run)
        self._context = context
        self._job = job
        self._baseline = baseline
        self._updates = updates

    @property
    def _place(self) -> Place:
        return self._context.places.current

    @property
    def _limits(self) -> Limits:
        return Limits(parse_seconds(self._job.timeout), self._context.deadline, self._context.workspace.closing)

    def _once(self, name: str, key: str, purpose: str, activity: str, launch: Callable[[], BaseModel]) -> Exhibit:
        self._context.once(name, key, purpose, activity, launch)
        exhibit = self.archive.exhibit(name, key)
        assert exhibit is not None
        return exhibit

    def _whose(self, variant: Variant) -> str:
        return "the baseline" if variant.key == self._baseline.key else "the candidate"

    @cached_property
    def plan(self) -> Plan:
        def launch() -> Plan:
            audit, plan = audits.audit_baseline(self._place, self._baseline, self._limits, self._updates)
            assert audit.machine is not None
            self._context.places.note_gpus(audit.machine.gpus)
            audit.machine.hardware = self._place.survey().hardware
            self._context.run.put("audit", audit, _key(self._baseline, FREE))
            return plan

        plan = self.archive.read(self._once("plan", "", "audit", "auditing the baseline", launch), Plan)
        machine = self.archive.read(self._audit(self._baseline, FREE, plan), Audit).machine
        assert machine is not None
        self._context.use_machine(machine)
        return plan

    def plan_for(self, candidate: Variant) -> Plan:
        return self.plan.for_queue(self.archive.read(self.audit(candidate), Audit))

    @property
    def profiles(self) -> Profiles:
        return Profiles(self._place, self._limits, self._context.workspace.new_request().scratch)

    def sealed_start(self) -> Exhibit:
        def launch() -> Audit:
            try:
                audits.describe(self._place, replace(self._baseline, sealed=True), self._limits)
            except LaunchFailed as failure:
                if failure.was_cut_short:
                    raise
                return Audit(failure=failure.summary)
            return Audit()

        return self._once("sealed", self._context.workspace.isolation, "audit", "starting the baseline sealed", launch)

    def audit(self, variant: Variant, mode: Mode = FREE, profile: bool = False, repeat: bool = False) -> Exhibit:
        """Return the audit that was made in this mode, or with `repeat` a second one."""
        return self._audit(variant, mode, self.plan, profile, repeat)

    def _audit(self, variant: Variant, mode: Mode, plan: Plan, profile: bool = False, repeat: bool = False) -> Exhibit:
        def launch() -> Audit:
            try:
                return audits.audit(self._place, variant, self._limits, mode, plan, profile)
            except LaunchFailed as failure:
                # A job may be unable to run steered or lifted, which costs only that comparison.
                needed = variant.key == self._baseline.key and not (mode.steering or mode.lifted)
                if needed or not failure.is_the_variants:
                    raise
                return Audit(failure=failure.summary)

        activity = "measuring the tolerances" if mode.perturbation else f"auditing {self._whose(variant)}"
        return self._once("audit", _key(variant, mode) + "/again" * repeat, "audit", activity + _how(mode), launch)

    def audit_both(self, candidate: Variant, mode: Mode) -> tuple[Exhibit, Exhibit]:
        """Return the baseline's audit and the candidate's. Where two fit on the machine, they start together."""
        sides = [self._baseline, candidate]
        missing = [
            key for key in dict.fromkeys(_key(side, mode) for side in sides) if not self.archive.exhibit("audit", key)
        ]
        # The first audits time the phases of an update, so they run alone.
        if len(missing) == 2 and mode != FREE and self._interleaves:
            self._context.progress.doing("auditing both sides" + _how(mode))
            try:
                with self._context.spending("audit"):
                    found = audits.audit_together(self._place, sides, self._limits, mode, self.plan)
                for key, audit in zip(missing, found, strict=True):
                    self._context.run.put("audit", audit, key)
            except LaunchFailed as failure:  # alone, each shows whether the failure was its own
                if failure.was_cut_short:
                    raise
        return self.audit(self._baseline, mode), self.audit(candidate, mode)

    def rehearsal(self, variant: Variant, mode: Mode, deadline: float) -> Exhibit:
        limits = replace(self._limits, deadline=deadline)
        return self._once(
            "rehearsal",
            _key(variant, mode),
            "rehearsal",
            f"making {self._whose(variant)} evaluate, save and resume",
            lambda: audits.rehearse(self._place, variant, limits, mode, self._job.resume),
        )

    def tests(self, candidate: Variant) -> Exhibit:
        def launch() -> Tests:
            ours = audits.failure_of_tests(self._place, candidate, self._limits, self._job.tests)
            theirs = ours and audits.failure_of_tests(self._place, self._baseline, self._limits, self._job.tests)
            return Tests(candidate_failure=ours, baseline_failure=theirs)

        return self._once("tests", candidate.key, "tests", "running your tests", launch)

    def pair_of_baselines(self) -> Exhibit:
        def launch() -> Pair:
            # This pair measures start-up too, which a neighbour slows unless each process has a core.
            together = 2 * self._machine.ranks <= self._machine.cores
            return self._pair(Pairing(self._place, self._limits, self.plan, None, together), self._baseline, False)

        return self._once("pair", "doctor", "doctor", "timing the baseline against itself", launch)

    def _baseline_here(self, candidate: Variant) -> Timed:
        """As it ran on the very nodes and GPUs that this thread's trial gets."""
        doctors, place = self.archive.read(self.pair_of_baselines(), Pair).baseline, self._place
        if doctors.place == place.name and not candidate.sealed:
            return doctors
        key, pairing = f"{place.name}/{candidate.sealed}", Pairing(place, self._limits, self.plan)
        exhibit = self._once(
            "timed", key, "doctor", "timing the baseline", lambda: pairing.alone(self._beside(candidate))
        )
        return self.archive.read(exhibit, Timed)

    def _beside(self, candidate: Variant) -> Variant:
        """A seal may take work away, such as posting metrics, and that must not pass for the patch's gain."""
        return replace(self._baseline, sealed=candidate.sealed)

    def screening_pair(self, candidate: Variant, lead: float, cap_bytes: int | None, deadline: float) -> Pair:
        """Interleaved with the baseline, or else run alone and set beside an earlier run of it at the same place."""
        mode = Mode(memory_limit_bytes=cap_bytes) if self._on_cpu else Mode(device_limit_bytes=cap_bytes)
        limits = replace(self._limits, deadline=min(deadline, self._context.deadline))
        pairing = Pairing(self._place, limits, self.plan, Screen(candidate, lead, mode), True)
        earlier = None if self._interleaves else self._baseline_here(candidate)
        with self._context.spending("trial"):
            if earlier is None:
                return pairing.interleaved(self._beside(candidate), candidate, random.random() < 0.5)
            pair = Pair(baseline=earlier, candidate=earlier, candidate_first=False, interleaved=False)
            pair.candidate = pairing.alone(candidate, timing.update_seconds(pair, earlier))
            if pair.candidate.place != earlier.place:
                raise LaunchFailed("lost", "moved to other nodes")
            return pair

    def confirming_pair(self, candidate: Variant, earlier: list[Pair]) -> Exhibit:
        first = candidate_goes_first([pair.candidate_first for pair in earlier])
        # The first pair measures start-up, and the others save its time.
        pairing = Pairing(self._place, self._limits, self.plan_for(candidate), start_together=bool(earlier))
        number = len(earlier) + 1
        key, activity = f"{candidate.key}/{number}", f"timing fresh pair {number}"
        return self._once("pair", key, "confirmation", activity, lambda: self._pair(pairing, candidate, first))

    @cached_property
    def _machine(self) -> Machine:
        machine = self.archive.read(self.audit(self._baseline), Audit).machine
        assert machine is not None
        return machine

    @property
    def _on_cpu(self) -> bool:
        return self._machine.device == "cpu"

    @cached_property
    def _interleaves(self) -> bool:
        """On an accelerator, freezing would force waits and hide overlap."""
        earlier = self._context.run.get("pair", Pair, "doctor")
        audit = self.archive.read(self.audit(self._baseline), Audit)
        fits = 3 * audit.peak_bytes * self._machine.ranks < psutil.virtual_memory().available
        return self._on_cpu and fits and self._context.places.is_local and (earlier is None or earlier.interleaved)

    def _pair(self, pairing: Pairing, candidate: Variant, candidate_first: bool) -> Pair:
        if self._interleaves:
            try:
                return pairing.interleaved(self._beside(candidate), candidate, candidate_first)
            except LaunchFailed as failure:
                if failure.was_cut_short:
                    raise
                self._interleaves = False  # two of them may not live at once: a fixed port, say
        return pairing.in_sequence(self._beside(candidate), candidate, candidate_first)


def _how(mode: Mode) -> str:
    ways = {"steered": mode.steering, "in float32": mode.lifted, "with fixed randomness": mode.fixed_random}
    return "".join(f", {way}" for way, holds in ways.items() if holds)


def _key(variant: Variant, mode: Mode) -> str:
    """Each version of the rules has audits of its own, since an earlier one recorded less."""
    parts = [variant.key, f"rules {RULES}", f"{mode.perturbation:g}", "fixed" if mode.fixed_random else "real"]
    if mode.steering:
        parts.append("steered " + sha256(repr(mode.steering).encode())[:8])
    if mode.lifted:
        parts.append("lifted with casts" if mode.lifted_casts else "lifted")
    return "/".join(parts)
