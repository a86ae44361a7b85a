"""Runs and judges a server. Every launch is a fresh server that sees each request once."""

import math
from dataclasses import replace
from functools import cached_property

from outpace.diagnose.diagnosis import Diagnosis
from outpace.errors import OutpaceError
from outpace.job import layout, server_settings, servers
from outpace.job.command import Command
from outpace.job.facts import Description, Facts
from outpace.job.kinds import Serving
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.journal import tables
from outpace.journal.records import Options
from outpace.journal.tables import Table
from outpace.run.failures.failure import LaunchFailed
from outpace.run.launch import Launch, Limits
from outpace.units import parse_seconds
from outpace.verify import limits, timing
from outpace.verify.answers import Rescored, key_of
from outpace.verify.case import RULES
from outpace.verify.evidence import Machine, Record
from outpace.verify.loads import Load, are_streamed
from outpace.verify.replies import Answer
from outpace.verify.serving import ServingCase
from outpace.verify.verdict import Verdict, within
from outpace.workloads import helpers
from outpace.workloads.context import Context
from outpace.workloads.limited import LimitedScreening
from outpace.workloads.serving import figures, scoring
from outpace.workloads.serving.requests import Body
from outpace.workloads.serving.schedule import Schedule
from outpace.workloads.session import Session
from outpace.workloads.verdicts import judge_and_store
from outpace.workloads.workload import Confirmation, Screening, Workload

_DRIVER = helpers.in_our_python("outpace.workloads.serving.driver")
_ALONE = 3
_ALONE_IF_ASKED = 16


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
    waivable = ("answers", "held_back", "trainer_logprobs", "reproduces", "fresh_work", "context")
    pair_table = _PAIRS

    def __init__(self, context: Context, job: Job, baseline: Variant, options: Options) -> None:
        super().__init__(context, job, baseline, options)
        assert job.serving is not None
        self._wanted = job.serving
        self._schedule = Schedule(context.workspace.project, job.serving)
        self._schedule.require_time(context.seconds_left)
        figures.fewest_pairs(job.serving, len(self._schedule.every))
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
            flag = server_settings.help_flag(facts)
            usage = helpers.ask(launch, "usage", flag=flag)["text"]
        assert written.serving is not None
        settings = server_settings.settings(facts, usage, written.serving)
        return super().discover(session, command, written).model_copy(update={"settings": settings})

    def _load(
        self,
        variant: Variant,
        numbers: list[int],
        audit: bool = False,
        seed: int = 0,
        trial_deadline: float | None = None,
    ) -> Load:
        """Start the server and send it these requests. `seed` chooses random arrivals.

        A trial is stopped early once it has missed a limit.
        """
        project = self._context.workspace.project
        schedule = self._schedule
        if "{port}" not in variant.command.text() + layout.script_text(project, variant.command):
            raise OutpaceError(
                f"The command has no {{port}}: {variant.command.text()}",
                "Put it where the port goes.",
            )
        with helpers.started(self._context, self._job, variant, _DRIVER, trial_deadline) as launch:
            start = helpers.ask(
                launch,
                "start",
                example=schedule.bodies[0],
                names=servers.model_names(variant.command),
                concurrency=self._wanted.concurrency,
            )
            load = self._send(
                launch,
                numbers,
                concurrency=self._wanted.concurrency,
                logprobs=audit,
                offsets=schedule.offsets(numbers, seed),
                allowances=schedule.allowances(len(numbers)) if trial_deadline else [],
            )
            if self._wanted.batch_invariant:
                again = _ALONE_IF_ASKED
            else:
                again = _ALONE if variant.key == self._baseline.key else 0
            if audit and again:
                load.alone = self._send(
                    launch, numbers[:again], concurrency=1, logprobs=True
                ).answers
        self._context.run.put(tables.MACHINE, Machine.model_validate(start["machine"]))
        place = self._context.places.current.name
        more = {"startup_seconds": start["seconds"], "place": place, **start["model"]}
        return Load.model_validate(dict(load) | more)

    def _send(self, launch: Launch, numbers: list[int], **how: object) -> Load:
        bodies = [self._schedule.bodies[number] for number in numbers]
        got = helpers.ask(launch, "load", bodies=bodies, **how)
        self._only_chats = got["only_chats"]
        answers = [Answer(request=numbers[index], **fields) for index, fields in got["answers"]]
        return Load(
            answers=answers,
            seconds=got["seconds"],
            peak_bytes=got["peak_bytes"],
            streams=are_streamed(answers),
            arrives_at_random=bool(self._wanted.rate and not self._wanted.timestamps),
        )

    def _load_or_failure(self, variant: Variant, audit: bool, seed: int = 0) -> Load:
        try:
            return self._load(variant, self._schedule.every, audit, seed)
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
    def _reference(self) -> Load:
        """The baseline's audit, by which every load's tokens are counted."""
        return self._audit(self._baseline)

    def _baseline_here(self, sealed: bool) -> Load:
        key = f"baseline/{self._context.places.current.name}/{sealed}"
        variant = replace(self._baseline, sealed=sealed)
        return self._context.collect(
            _LOADS,
            key,
            "doctor",
            "timing the baseline",
            lambda: self._load(variant, self._schedule.searched),
        )

    @property
    def machine(self) -> Machine:
        self._audit(self._baseline)
        return self._context.run.require(tables.MACHINE)

    @property
    def _is_searching(self) -> bool:
        return self._context.run.has(tables.DIAGNOSIS)

    def _case(self, candidate: Variant) -> ServingCase:
        """Return the case of the audits. In a search, trials and fresh pairs judge the limits."""
        ours, theirs = self._audit(self._baseline), self._audit(candidate)
        formats = servers.formats_of_both(
            self._context.workspace.project,
            (self._baseline, candidate),
            [ours.weight_bits, theirs.weight_bits],
        )
        if candidate.key != self._baseline.key and within("precision", self._options.allow):
            formats[1].extend(servers.formats_by_batch(ours.weight_bits))
        return ServingCase(
            terms=self._terms(candidate),
            formats=formats,
            held_back=self._schedule.held_back if self._is_searching else [],
            limits={} if self._is_searching else self._wanted.limits,
            **self._wanted.model_dump(include={"objective", "batch_invariant", "matches_trainer"}),
            baseline=ours,
            candidate=theirs,
        )

    def _judge(self, case: ServingCase, key: str) -> Verdict:
        case.rescored = self._rescored
        case.rules_version = RULES
        if not case.candidate.failure and (unknown := case.to_rescore):
            asked = [(self._as_sent(answer.request), answer) for answer in unknown]
            self._rescored |= scoring.rescored(
                self._context, self._job, self._baseline.command, asked
            )
        requested = {
            key_of(answer)
            for load in (case.baseline, case.candidate, *(t for _, t in case.pairs))
            for answer in load.answers
        }
        case.rescored = {
            name: scored for name, scored in self._rescored.items() if name in requested
        }
        return judge_and_store(self._context.run, case, key)

    def _as_sent(self, number: int) -> Body:
        body = self._schedule.bodies[number]
        if self._only_chats and "prompt" in body:
            return body | {"messages": [{"role": "user", "content": body["prompt"]}]}
        return body

    def _speedup(self, ours: Load, theirs: Load) -> float:
        goal = self._wanted.objective
        return ours.cost(goal, self._reference) / theirs.cost(goal, self._reference)

    def examine(self) -> tuple[Diagnosis, Verdict]:
        audit = self._reference
        timed = self._baseline_here(False)
        # The user's limits and requirements are for candidates. The baseline may well miss them.
        case = self._case(self._baseline).model_copy(
            update={"limits": {}, "batch_invariant": False, "matches_trainer": False}
        )
        noise = min(max(abs(math.log(self._speedup(audit, timed))), 0.03), 0.1)
        whole, trial = (load.startup_seconds + load.seconds for load in (audit, timed))
        facts = [("Requests", self._schedule.described)]
        diagnosis = Diagnosis.of_other_work(
            self.machine, audit.seconds, noise, 1.2 * trial, 2.4 * whole, facts
        )
        diagnosis.peak_bytes = audit.peak_bytes
        figures.add_to(diagnosis, self._wanted, timed, audit)
        if servers.is_quantised(audit.weight_bits) and not within("precision", self._options.allow):
            diagnosis.notes.append(
                "With quantised weights, the size of a batch can change the activations' format, "
                "and so an answer. `--allow precision` permits that."
            )
        return diagnosis, judge_and_store(self._context.run, case, tables.BASELINE)

    def screen(self, candidate: Variant, lead: float, deadline: float) -> Screening:
        wanted = self._wanted
        ours = self._baseline_here(candidate.sealed)
        with self._context.spending("trial"):
            theirs = self._load(candidate, self._schedule.searched, trial_deadline=deadline)
        found = figures.of_load(wanted, theirs, self._reference)
        limit_use, nearest_limit = figures.nearest_limit(wanted, found)
        same = all(map(Answer.says_the_same_as, ours.answers, theirs.answers))
        if len(theirs.answers) < len(ours.answers):
            nearest_limit += (
                f"; stopped after {len(theirs.answers)} of {len(ours.answers)} requests"
            )
            same = False
            if wanted.objective != "throughput":
                ours.answers = ours.answers[: len(theirs.answers)]
        return LimitedScreening(
            self._speedup(ours, theirs),
            theirs.peak_bytes,
            same and not (wanted.batch_invariant or wanted.matches_trainer),
            theirs.place,
            figures=found,
            limit_use=limit_use,
            nearest_limit=nearest_limit,
        )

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
        loads = [self._load_or_failure(side, audit=False, seed=number) for side in sides[::order]]
        ours, theirs = loads[::order]
        return _Loads(baseline=ours, candidate=theirs, candidate_first=candidate_first)

    def gain_of(self, candidate: Variant, pair: _Loads) -> float:
        return math.nan if pair.candidate.failure else self._speedup(pair.baseline, pair.candidate)

    def is_settled(self, candidate: Variant, pairs: list[_Loads]) -> bool:
        """Return whether a limit is missed, or all are shown to hold and the gain is clear."""
        wanted = self._wanted.limits
        if not wanted or len(pairs) not in timing.LOOKS or len(pairs) == max(timing.LOOKS):
            return super().is_settled(candidate, pairs)
        ours, theirs = (
            limits.in_fresh_runs(wanted, loads, self._reference).status
            for loads in ([pair.baseline for pair in pairs], [pair.candidate for pair in pairs])
        )
        if theirs != "pass":
            return theirs == "fail"
        # To hold a limit that the baseline misses is a gain at any speed.
        return ours == "fail" or super().is_settled(candidate, pairs)

    def conclude(self, candidate: Variant, pairs: list[_Loads], settled: bool) -> Confirmation:
        case = self._case(candidate)
        case.pairs = [(pair.baseline, pair.candidate) for pair in pairs]
        if pairs:
            case.limits = self._wanted.limits
        verdict = self._judge(case, candidate.key)
        is_measured = case.speedups and verdict.result != "failed"
        return Confirmation(
            verdict, case.speedup, figures.measurement(case) if is_measured else None, settled
        )

    def failure_when_sealed(self) -> str | None:
        try:
            self._baseline_here(sealed=True)
        except LaunchFailed as failure:
            if not failure.is_the_variants:
                raise
            return failure.summary
        return None
