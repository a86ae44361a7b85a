"""Runs and judges a server. Every launch is a fresh server that sees each request once."""

import contextlib
import math
import statistics
from dataclasses import replace
from functools import cached_property

from outpace.diagnose.diagnosis import Diagnosis
from outpace.errors import OutpaceError
from outpace.job import layout, servers
from outpace.job.command import Command
from outpace.job.facts import Description, Facts
from outpace.job.kinds import Serving
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.journal import tables
from outpace.journal.records import Measurement, Options
from outpace.journal.tables import Table
from outpace.run.failures.failure import LaunchFailed
from outpace.run.launch import Launch, Limits
from outpace.units import duration, parse_seconds, size
from outpace.verify.answers import Answer, Rescored, key_of
from outpace.verify.evidence import Machine, Record
from outpace.verify.serving import Goal, Load, ServingCase, shown
from outpace.verify.verdict import Verdict
from outpace.workloads import helpers
from outpace.workloads.context import Context
from outpace.workloads.serving import requests
from outpace.workloads.session import Session
from outpace.workloads.verdicts import judge_and_store
from outpace.workloads.workload import Confirmation, Screening, Workload

_DRIVER = helpers.in_our_python("outpace.workloads.serving.driver")
_ALONE = 3
_ALONE_IF_ASKED = 16
_NAMES: dict[Goal, str] = {
    "throughput": "Throughput",
    "ttft": "Time to the first token",
    "tpot": "Time for each token",
}


class _Loads(Record):
    baseline: Load
    candidate: Load
    candidate_first: bool


_LOADS = Table("load", Load)
_PAIRS = Table("loads", _Loads)


class ServingWork(Workload[_Loads]):
    subject = "server"
    compared = "the answers"
    section_type = Serving
    case_type = ServingCase
    waivable = ("answers", "held_back", "trainer_logprobs", "reproduces", "fresh_work")
    pair_table = _PAIRS

    def __init__(self, context: Context, job: Job, baseline: Variant, options: Options) -> None:
        super().__init__(context, job, baseline, options)
        assert job.serving is not None
        self._wanted = job.serving
        self._bodies = requests.read(context.workspace.project / job.serving.requests)
        self._held_back = requests.held_back(len(self._bodies))
        self._all = list(range(len(self._bodies)))
        self._rescored: dict[str, Rescored] = {}
        self._only_chats = False

    @classmethod
    def discover(cls, session: Session, command: Command, written: Job) -> Job:
        session.prepare([command], written.outputs)
        session.progress.doing("asking the server what it accepts")
        facts = Facts(layout.Layout.of(session.project, command), Description())
        limits = Limits(parse_seconds(written.timeout), session.deadline)
        with Launch(session.places.current, Variant(command), _DRIVER, limits) as launch:
            launch.advance(1)
            usage = helpers.ask(launch, "usage")["text"]
        job = super().discover(session, command, written)
        return job.model_copy(update={"settings": servers.settings(facts, usage)})

    def _load(
        self,
        variant: Variant,
        numbers: list[int],
        audit: bool = False,
        deadline: float | None = None,
    ) -> Load:
        project = self._context.workspace.project
        concurrency = self._wanted.concurrency
        if "{port}" not in variant.command.text() + layout.script_text(project, variant.command):
            raise OutpaceError(
                f"The command has no {{port}}: {variant.command.text()}",
                "Put it where the port goes.",
            )
        with helpers.started(self._context, self._job, variant, _DRIVER, deadline) as launch:
            order = {
                "example": self._bodies[0],
                "names": servers.model_names(variant.command),
                "concurrency": concurrency,
            }
            start = helpers.ask(launch, "start", **order)

            def send(chosen: list[int], at_once: int) -> tuple[list[Answer], float, int]:
                bodies = [self._bodies[number] for number in chosen]
                got = helpers.ask(
                    launch, "load", bodies=bodies, concurrency=at_once, logprobs=audit
                )
                self._only_chats = got["only_chats"]
                found = [
                    Answer(request=n, **answer)
                    for n, answer in zip(chosen, got["answers"], strict=True)
                ]
                return found, got["seconds"], got["peak_bytes"]

            answers, seconds, peak = send(numbers, concurrency)
            if self._wanted.batch_invariant:
                again = _ALONE_IF_ASKED
            else:
                again = _ALONE if variant.key == self._baseline.key else 0
            alone = send(numbers[:again], 1)[0] if audit and again else []
        self._context.run.put(tables.MACHINE, Machine.model_validate(start["machine"]))
        place = self._context.places.current.name
        return Load(
            answers=answers,
            alone=alone,
            seconds=seconds,
            startup_seconds=start["seconds"],
            peak_bytes=peak,
            place=place,
        )

    def _load_or_failure(self, variant: Variant, audit: bool) -> Load:
        try:
            return self._load(variant, self._all, audit)
        except LaunchFailed as failure:
            if variant.key == self._baseline.key or not failure.is_the_variants:
                raise
            return Load(failure=failure.summary)

    def _audit(self, variant: Variant) -> Load:
        whose = "baseline" if variant.key == self._baseline.key else "candidate"
        return self._context.collect(
            _LOADS,
            variant.key,
            "audit",
            f"collecting the {whose}'s answers",
            lambda: self._load_or_failure(variant, True),
        )

    @cached_property
    def _searched(self) -> list[int]:
        return [number for number in self._all if number not in self._held_back]

    def _baseline_here(self, sealed: bool) -> Load:
        key = f"baseline/{self._context.places.current.name}/{sealed}"
        variant = replace(self._baseline, sealed=sealed)
        return self._context.collect(
            _LOADS,
            key,
            "doctor",
            "timing the baseline",
            lambda: self._load(variant, self._searched),
        )

    @property
    def machine(self) -> Machine:
        self._audit(self._baseline)
        return self._context.run.require(tables.MACHINE)

    def _case(self, candidate: Variant) -> ServingCase:
        project = self._context.workspace.project
        ours, theirs = (servers.formats(project, side) for side in (self._baseline, candidate))
        wanted = self._wanted.model_dump(
            include={"objective", "limits", "batch_invariant", "matches_trainer"}
        )
        wanted |= {"baseline": self._audit(self._baseline), "candidate": self._audit(candidate)}
        held_back = self._held_back if self._context.run.has(tables.DIAGNOSIS) else []
        return ServingCase(
            terms=self._terms(candidate), formats=(ours, theirs), held_back=held_back, **wanted
        )

    def _judge(self, case: ServingCase, key: str) -> Verdict:
        case.rescored = self._rescored
        if not case.candidate.failure and (unknown := case.to_rescore):
            self._rescore(unknown)
        requested = {
            key_of(answer)
            for load in (case.baseline, case.candidate, *(t for _, t in case.pairs))
            for answer in load.answers
        }
        case.rescored = {
            name: scored for name, scored in self._rescored.items() if name in requested
        }
        return judge_and_store(self._context.run, case, key)

    def _rescore(self, answers: list[Answer]) -> None:
        """Score the answers with the model itself. If none loads here, they stay unexplained."""
        named = [
            self._wanted.scorer,
            *servers.model_names(self._baseline.command),
            self._bodies[0].get("model"),
        ]
        plausible = (name for name in named if name and servers.may_be_a_model(name))
        model = next(plausible, self._wanted.scorer)
        if not model:
            return
        self._context.progress.doing(f"rescoring with {model}")
        with contextlib.suppress(LaunchFailed, OutpaceError), self._context.spending("audit"):
            mode = helpers.in_the_jobs_python(self._wanted.python, "rescoring")
            with helpers.started(
                self._context, self._job, Variant(Command(words=(model,))), mode
            ) as launch:
                for name, answer in {key_of(answer): answer for answer in answers}.items():
                    body = self._bodies[answer.request]
                    if self._only_chats and "prompt" in body:
                        body = {"messages": [{"role": "user", "content": body["prompt"]}]}
                    self._rescored[name] = Rescored(
                        **helpers.ask(launch, "score", body=body, text=answer.text)
                    )

    def examine(self) -> tuple[Diagnosis, Verdict]:
        audit = self._audit(self._baseline)
        timed = self._baseline_here(False)
        goal = self._wanted.objective
        # The user's limits and requirements are for candidates. The baseline may well miss them.
        case = self._case(self._baseline).model_copy(
            update={"limits": {}, "batch_invariant": False, "matches_trainer": False}
        )
        noise = min(max(abs(math.log(audit.cost(goal) / timed.cost(goal))), 0.03), 0.1)
        facts = [(title, shown(name, audit.figure(name, audit))) for name, title in _NAMES.items()]
        facts += [
            (
                "Requests",
                f"{len(self._all):,}, {self._wanted.concurrency} at once; "
                f"{len(self._held_back)} are held back",
            )
        ]
        whole, trial = (load.startup_seconds + load.seconds for load in (audit, timed))
        diagnosis = Diagnosis.of_other_work(
            self.machine, audit.seconds, noise, 1.2 * trial, 2.4 * whole, facts
        )
        diagnosis.peak_bytes = audit.peak_bytes
        return diagnosis, judge_and_store(self._context.run, case, tables.BASELINE)

    def screen(self, candidate: Variant, lead: float, deadline: float) -> Screening:
        ours = self._baseline_here(candidate.sealed)
        with self._context.spending("trial"):
            theirs = self._load(candidate, self._searched, deadline=deadline)
        our_texts = [answer.text for answer in ours.answers]
        their_texts = [answer.text for answer in theirs.answers]
        same = our_texts == their_texts
        plain = not (
            self._wanted.limits or self._wanted.batch_invariant or self._wanted.matches_trainer
        )
        speedup = ours.cost(self._wanted.objective) / theirs.cost(self._wanted.objective)
        return Screening(speedup, theirs.peak_bytes, same and plain, theirs.place)

    def verify(self, candidate: Variant) -> Verdict:
        case = self._case(candidate)
        case.candidate.answers = [
            a for a in case.candidate.answers if a.request not in case.held_back
        ]
        case.candidate.alone = [a for a in case.candidate.alone if a.request not in case.held_back]
        return self._judge(case, candidate.key)

    def verify_finalist(self, candidate: Variant, spare_seconds: float) -> Verdict:
        return self._judge(self._case(candidate), candidate.key)

    def run_pair(self, candidate: Variant, number: int, candidate_first: bool) -> _Loads:
        order = -1 if candidate_first else 1
        sides = [replace(self._baseline, sealed=candidate.sealed), candidate]
        ours, theirs = [self._load_or_failure(side, audit=False) for side in sides[::order]][
            ::order
        ]
        return _Loads(baseline=ours, candidate=theirs, candidate_first=candidate_first)

    def gain_of(self, candidate: Variant, pair: _Loads) -> float:
        goal = self._wanted.objective
        return (
            math.nan
            if pair.candidate.failure
            else pair.baseline.cost(goal) / pair.candidate.cost(goal)
        )

    def conclude(self, candidate: Variant, pairs: list[_Loads], settled: bool) -> Confirmation:
        case = self._case(candidate)
        case.pairs = [(pair.baseline, pair.candidate) for pair in pairs]
        verdict = self._judge(case, candidate.key)
        measured = self._measured(case) if case.speedups and verdict.result != "failed" else None
        return Confirmation(verdict, case.speedup, measured, settled)

    def _measured(self, case: ServingCase) -> Measurement:
        sides = list(zip(*case.pairs, strict=True))

        def mean(goal: Goal) -> tuple[float, float]:
            ours, theirs = (
                statistics.geometric_mean(load.figure(goal, case.baseline) for load in side)
                for side in sides
            )
            return ours, theirs

        ours, theirs = (max(load.peak_bytes for load in side) for side in sides)
        rows = [
            (title, shown(goal, mean(goal)[0]), shown(goal, mean(goal)[1]))
            for goal, title in _NAMES.items()
        ]
        before, after = (
            duration(statistics.median(load.startup_seconds for load in side)) for side in sides
        )
        rows += [("Start-up", before, after), ("Host memory", size(ours), size(theirs))]
        figures = mean(case.objective)
        seconds = (1 / figures[0], 1 / figures[1]) if case.objective == "throughput" else figures
        units = {"throughput": "a token", "ttft": "the first token", "tpot": "each further token"}
        unit = units[case.objective]
        return Measurement.of_other_work(unit, case.speedups, seconds, (ours, theirs), rows)

    def failure_when_sealed(self) -> str | None:
        try:
            self._baseline_here(sealed=True)
        except LaunchFailed as failure:
            if not failure.is_the_variants:
                raise
            return failure.summary
        return None
