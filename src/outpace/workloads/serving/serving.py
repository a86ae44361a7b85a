"""A server under judgement. Every launch is a fresh server that sees each request once."""

import contextlib
import math
import statistics
from dataclasses import replace
from functools import cached_property

from outpace.diagnose.diagnosis import Diagnosis
from outpace.errors import OutpaceError
from outpace.job import layout, servers
from outpace.job.command import Command
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.journal.records import Measurement, Options
from outpace.run.failure import LaunchFailed
from outpace.units import duration, size
from outpace.verify import timing
from outpace.verify.answers import Answer, Rescored, key_of
from outpace.verify.evidence import Machine, Record
from outpace.verify.serving import Goal, Load, ServingCase, shown
from outpace.verify.verdict import Verdict
from outpace.workloads import helpers, pairing
from outpace.workloads.context import Context
from outpace.workloads.rulings import rule
from outpace.workloads.seam import Confirmation, Screening, Workload
from outpace.workloads.serving import requests

DRIVER = helpers.in_our_python("outpace.workloads.serving.driver")
_ALONE, _ALONE_IF_ASKED = 3, 16
_NAMES: dict[Goal, str] = {"throughput": "Throughput", "ttft": "Time to the first token", "tpot": "Time for each token"}


class _Loads(Record):
    baseline: Load
    candidate: Load
    candidate_first: bool


class Serving(Workload):
    def __init__(self, context: Context, job: Job, baseline: Variant, options: Options) -> None:
        super().__init__(context, job, baseline, options)
        assert job.serving is not None
        self._wanted = job.serving
        self._bodies = requests.read(context.workspace.project / job.serving.requests)
        self._held_back = requests.held_back(len(self._bodies))
        self._all = list(range(len(self._bodies)))
        self._rescored: dict[str, Rescored] = {}
        self._only_chats = False

    def _load(self, variant: Variant, numbers: list[int], audit: bool = False, deadline: float | None = None) -> Load:
        project, concurrency = self._context.workspace.project, self._wanted.concurrency
        if "{port}" not in variant.command.text() + layout.script_text(project, variant.command):
            raise OutpaceError(f"The command has no {{port}}: {variant.command.text()}", "Put it where the port goes.")
        with helpers.started(self._context, self._job, variant, DRIVER, deadline) as launch:
            order = {
                "example": self._bodies[0],
                "names": servers.model_names(variant.command),
                "concurrency": concurrency,
            }
            start = helpers.ask(launch, "start", **order)

            def send(chosen: list[int], at_once: int) -> tuple[list[Answer], float, int]:
                bodies = [self._bodies[number] for number in chosen]
                got = helpers.ask(launch, "load", bodies=bodies, concurrency=at_once, logprobs=audit)
                self._only_chats = got["only_chats"]
                found = [Answer(request=n, **answer) for n, answer in zip(chosen, got["answers"], strict=True)]
                return found, got["seconds"], got["peak_bytes"]

            answers, seconds, peak = send(numbers, concurrency)
            again = _ALONE_IF_ASKED if self._wanted.batch_invariant else _ALONE * (variant.key == self._baseline.key)
            alone = send(numbers[:again], 1)[0] if audit and again else []
        self._context.run.put("machine", Machine.model_validate(start["machine"]))
        place = self._context.places.current.name
        return Load(
            answers=answers,
            alone=alone,
            seconds=seconds,
            startup_seconds=start["seconds"],
            peak_bytes=peak,
            place=place,
        )

    def _or_its_failure(self, variant: Variant, audit: bool) -> Load:
        try:
            return self._load(variant, self._all, audit)
        except LaunchFailed as failure:
            if variant.key == self._baseline.key or not failure.is_the_variants:
                raise
            return Load(failure=failure.summary)

    def _audit(self, variant: Variant) -> Load:
        whose = "baseline" if variant.key == self._baseline.key else "candidate"
        self._context.once(
            "load",
            variant.key,
            "audit",
            f"collecting the {whose}'s answers",
            lambda: self._or_its_failure(variant, True),
        )
        return self._context.run.require("load", Load, variant.key)

    @cached_property
    def _searched(self) -> list[int]:
        return [number for number in self._all if number not in self._held_back]

    def _baseline_here(self, sealed: bool) -> Load:
        key = f"baseline/{self._context.places.current.name}/{sealed}"
        variant = replace(self._baseline, sealed=sealed)
        self._context.once("load", key, "doctor", "timing the baseline", lambda: self._load(variant, self._searched))
        return self._context.run.require("load", Load, key)

    @property
    def machine(self) -> Machine:
        self._audit(self._baseline)
        return self._context.run.require("machine", Machine)

    def _case(self, candidate: Variant) -> ServingCase:
        project = self._context.workspace.project
        ours, theirs = (servers.formats(project, side) for side in (self._baseline, candidate))
        wanted = self._wanted.model_dump(include={"objective", "limits", "batch_invariant", "matches_trainer"})
        wanted |= {"baseline": self._audit(self._baseline), "candidate": self._audit(candidate)}
        held_back = self._held_back if self._context.run.keys("diagnosis") else []
        return ServingCase(terms=self._terms(candidate), formats=(ours, theirs), held_back=held_back, **wanted)

    def _judge(self, case: ServingCase, key: str) -> Verdict:
        case.rescored = self._rescored
        if not case.candidate.failure and (unknown := case.to_rescore):
            self._rescore(unknown)
        requested = {
            key_of(answer)
            for load in (case.baseline, case.candidate, *(t for _, t in case.pairs))
            for answer in load.answers
        }
        case.rescored = {name: scored for name, scored in self._rescored.items() if name in requested}
        return rule(self._context.run, case, key)

    def _rescore(self, answers: list[Answer]) -> None:
        """Without a model that loads here, the answers stay unexplained."""
        named = [self._wanted.scorer, *servers.model_names(self._baseline.command), self._bodies[0].get("model")]
        if not (model := next((name for name in named if name and servers.may_be_a_model(name)), self._wanted.scorer)):
            return
        self._context.progress.doing(f"rescoring with {model}")
        with contextlib.suppress(LaunchFailed, OutpaceError), self._context.spending("audit"):
            mode = helpers.in_the_jobs_python(self._wanted.python, "rescoring")
            with helpers.started(self._context, self._job, Variant(Command(words=(model,))), mode) as launch:
                for name, answer in {key_of(answer): answer for answer in answers}.items():
                    body = self._bodies[answer.request]
                    if self._only_chats and "prompt" in body:
                        body = {"messages": [{"role": "user", "content": body["prompt"]}]}
                    self._rescored[name] = Rescored(**helpers.ask(launch, "score", body=body, text=answer.text))

    def examine(self) -> tuple[Diagnosis, Verdict]:
        audit, timed, goal = self._audit(self._baseline), self._baseline_here(False), self._wanted.objective
        # The user's own limits and wishes are for the candidates, and the baseline may well miss them.
        case = self._case(self._baseline).model_copy(
            update={"limits": {}, "batch_invariant": False, "matches_trainer": False}
        )
        noise = min(max(abs(math.log(audit.cost(goal) / timed.cost(goal))), 0.03), 0.1)
        facts = [(title, shown(name, audit.figure(name, audit))) for name, title in _NAMES.items()]
        facts += [
            (
                "Requests",
                f"{len(self._all):,}, {self._wanted.concurrency} at once; {len(self._held_back)} are held back",
            )
        ]
        whole, trial = (load.startup_seconds + load.seconds for load in (audit, timed))
        diagnosis = Diagnosis.of_other_work(self.machine, audit.seconds, noise, 1.2 * trial, 2.4 * whole, facts)
        diagnosis.peak_bytes = audit.peak_bytes
        return diagnosis, rule(self._context.run, case, "baseline")

    def screen(self, candidate: Variant, lead: float, deadline: float) -> Screening:
        ours = self._baseline_here(candidate.sealed)
        with self._context.spending("trial"):
            theirs = self._load(candidate, self._searched, deadline=deadline)
        same = [answer.text for answer in ours.answers] == [answer.text for answer in theirs.answers]
        plain = not (self._wanted.limits or self._wanted.batch_invariant or self._wanted.matches_trainer)
        speedup = ours.cost(self._wanted.objective) / theirs.cost(self._wanted.objective)
        return Screening(speedup, theirs.peak_bytes, same and plain, theirs.place)

    def verify(self, candidate: Variant) -> Verdict:
        case = self._case(candidate)
        case.candidate.answers = [a for a in case.candidate.answers if a.request not in case.held_back]
        case.candidate.alone = [a for a in case.candidate.alone if a.request not in case.held_back]
        return self._judge(case, candidate.key)

    def verify_finalist(self, candidate: Variant, spare_seconds: float) -> Verdict:
        return self._judge(self._case(candidate), candidate.key)

    def confirm(self, candidate: Variant) -> Confirmation:
        case, orders = self._case(candidate), list[bool]()

        def launch() -> _Loads:
            first = pairing.candidate_goes_first(orders)
            sides = [replace(self._baseline, sealed=candidate.sealed), candidate][:: -1 if first else 1]
            ours, theirs = [self._or_its_failure(side, False) for side in sides][:: -1 if first else 1]
            return _Loads(baseline=ours, candidate=theirs, candidate_first=first)

        def next_pair() -> float:
            key = f"{candidate.key}/{len(orders) + 1}"
            self._context.once("loads", key, "confirmation", f"timing fresh pair {len(orders) + 1}", launch)
            pair = self._context.run.require("loads", _Loads, key)
            orders.append(pair.candidate_first)
            case.pairs.append((pair.baseline, pair.candidate))
            return math.nan if pair.candidate.failure else case.speedups[-1]

        pairing.until_settled(
            self._context, next_pair, lambda found: any(map(math.isnan, found)) or timing.is_settled(found)
        )
        verdict = self._judge(case, candidate.key)
        measured = self._measured(case) if case.speedups and verdict.result != "failed" else None
        return Confirmation(verdict, case.speedup, measured, timing.is_settled(case.speedups))

    def _measured(self, case: ServingCase) -> Measurement:
        sides = list(zip(*case.pairs, strict=True))

        def mean(goal: Goal) -> tuple[float, float]:
            ours, theirs = (
                statistics.geometric_mean(load.figure(goal, case.baseline) for load in side) for side in sides
            )
            return ours, theirs

        ours, theirs = (max(load.peak_bytes for load in side) for side in sides)
        rows = [(title, shown(goal, mean(goal)[0]), shown(goal, mean(goal)[1])) for goal, title in _NAMES.items()]
        before, after = (duration(statistics.median(load.startup_seconds for load in side)) for side in sides)
        rows += [("Start-up", before, after), ("Host memory", size(ours), size(theirs))]
        figures = mean(case.objective)
        seconds = (1 / figures[0], 1 / figures[1]) if case.objective == "throughput" else figures
        unit = {"throughput": "a token", "ttft": "the first token", "tpot": "each further token"}[case.objective]
        return Measurement.of_other_work(unit, case.speedups, seconds, (ours, theirs), rows)

    def failure_when_sealed(self) -> str | None:
        try:
            self._baseline_here(sealed=True)
        except LaunchFailed as failure:
            if not failure.is_the_variants:
                raise
            return failure.summary
        return None
