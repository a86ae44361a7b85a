"""Records which stored evidence a verdict came from, to derive it again without a launch."""

from dataclasses import replace
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from outpace.journal.store import DamagedRecord, Run
from outpace.journal.tables import Model, Table
from outpace.run.mode import Mode
from outpace.verify.case import Case, Rehearsed, Runs, Terms
from outpace.verify.evidence import Audit, Pair, Rehearsal, Tests, Timed
from outpace.verify.redrawing import Pairing
from outpace.verify.verdict import Verdict
from outpace.workloads.training.plan import Plan

AUDITS = Table("audit", Audit)
SEALED_STARTS = Table("sealed", Audit)
PAIRS = Table("pair", Pair)
TIMED_BASELINES = Table("timed", Timed)
REHEARSALS = Table("rehearsal", Rehearsal)
TESTS = Table("tests", Tests)
PLAN = Table("plan", Plan)


class RecordRef(BaseModel, frozen=True):
    """One record of the journal, as it was when it was judged."""

    name: str
    key: str
    sha256: str


Three = tuple[RecordRef, RecordRef, RecordRef]
"""The audits of the baseline, the perturbed baseline and the candidate."""


class Comparison(BaseModel):
    """Three audits that were steered, lifted or both, or three rehearsals."""

    audits: Three
    fixed_random: bool
    steered: bool
    lifted: bool

    @classmethod
    def of(cls, audits: Three, mode: Mode) -> "Comparison":
        return cls(
            audits=audits,
            fixed_random=mode.fixed_random,
            steered=bool(mode.steering),
            lifted=mode.lifted,
        )


class EvidenceList(BaseModel):
    """References to all the records that make up a `Case`."""

    terms: Terms
    real: Three
    fixed_random: Three | None = None
    rehearsals: tuple[RecordRef, RecordRef] | None = None
    """The rehearsals of rules 1 and 2."""
    rehearsed: Comparison | None = None
    not_rehearsed: str | None = None
    rehearsal_is_put_off: bool = False
    """Whether the rehearsal was left out only to keep time for the pairs."""
    not_run: list[str] = []
    can_resume: bool = True
    by_value: tuple[tuple[str, str], ...] = ()
    first_values: Pairing = ()
    as_run: Three | None = None
    """With `first_values`, the audits from the sides' own first values."""
    fixed_draws: bool = False
    tests: RecordRef | None = None
    pairs: list[RecordRef] = []
    steerable: bool = False
    steered: Comparison | None = None
    lifted: Comparison | None = None
    data_follows_weights: bool = False
    limits: list[str] = []
    rules: int = 1


class Judgement(BaseModel, serialize_by_alias=True):
    evidence: EvidenceList = Field(
        validation_alias=AliasChoices("evidence", "dossier"), serialization_alias="dossier"
    )
    verdict: Verdict


JUDGEMENTS = Table("judgement", Judgement)


class EvidenceReader:
    """Reads and caches the journal's records. Raises DamagedRecord if one's hash has changed."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._read: dict[RecordRef, BaseModel] = {}

    def ref(self, table: Table[Any], key: str) -> RecordRef | None:
        digest = self._run.digest(table, key)
        return RecordRef(name=table.name, key=key, sha256=digest) if digest else None

    def read(self, ref: RecordRef, table: Table[Model]) -> Model:
        if ref not in self._read:
            if self.ref(table, ref.key) != ref:
                raise DamagedRecord(ref.name, ref.key)
            self._read[ref] = self._run.require(table, ref.key)
        record = self._read[ref]
        assert isinstance(record, table.model)
        return record

    def runs(self, refs: Three) -> Runs:
        return Runs.of(*(self.read(ref, AUDITS) for ref in refs))

    def _compared(self, comparison: Comparison | None) -> Runs | None:
        if comparison is None:
            return None
        return replace(self.runs(comparison.audits), **comparison.model_dump(exclude={"audits"}))

    def _rehearsed(self, comparison: Comparison | None) -> Rehearsed | None:
        if comparison is None:
            return None
        ours, moved, theirs = (self.read(ref, REHEARSALS) for ref in comparison.audits)
        runs = Runs.of(ours.early, moved.early, theirs.early)
        return Rehearsed(replace(runs, **comparison.model_dump(exclude={"audits"})), ours, theirs)

    def case(self, evidence: EvidenceList) -> Case:
        rehearsals = [self.read(ref, REHEARSALS) for ref in evidence.rehearsals or ()]
        ours, theirs = rehearsals or (None, None)
        fixed = self.runs(evidence.fixed_random) if evidence.fixed_random else None
        return Case(
            real=replace(self.runs(evidence.real), also_steered=evidence.steerable),
            terms=evidence.terms,
            fixed_random=fixed
            and replace(fixed, fixed_random=True, also_steered=evidence.steerable),
            as_run=self.runs(evidence.as_run) if evidence.as_run else None,
            pairs=[self.read(ref, PAIRS) for ref in evidence.pairs],
            rehearsals=(ours, theirs) if ours and theirs else None,
            rehearsed_runs=self._rehearsed(evidence.rehearsed),
            not_rehearsed=evidence.not_rehearsed,
            not_run=tuple(evidence.not_run),
            can_resume=evidence.can_resume,
            tests=self.read(evidence.tests, TESTS) if evidence.tests else None,
            steered=self._compared(evidence.steered),
            lifted=self._compared(evidence.lifted),
            data_follows_weights=evidence.data_follows_weights,
            limits=tuple(evidence.limits),
            rules=evidence.rules,
        )
