"""Which stored evidence a verdict came from, so that it can be derived again without running anything."""

from dataclasses import replace
from typing import TypeVar

from pydantic import BaseModel

from outpace.journal.store import DamagedRecord, Run
from outpace.verify.case import Case, Runs, Terms
from outpace.verify.evidence import Audit, Pair, Rehearsal, Tests
from outpace.verify.verdict import Verdict

Model = TypeVar("Model", bound=BaseModel)


class Exhibit(BaseModel, frozen=True):
    """One record of the journal, as it was when it was judged."""

    name: str
    key: str
    sha256: str


Three = tuple[Exhibit, Exhibit, Exhibit]
"""The audits of the baseline, the perturbed baseline and the candidate."""


class Comparison(BaseModel):
    """Three audits that were steered, lifted or both."""

    audits: Three
    fixed_random: bool
    steered: bool
    lifted: bool


class Dossier(BaseModel):
    terms: Terms
    real: Three
    fixed_random: Three | None = None
    rehearsals: tuple[Exhibit, Exhibit] | None = None
    tests: Exhibit | None = None
    pairs: list[Exhibit] = []
    steerable: bool = False
    steered: Comparison | None = None
    lifted: Comparison | None = None
    data_follows_weights: bool = False
    limits: list[str] = []
    rules: int = 1


class Judgement(BaseModel):
    dossier: Dossier
    verdict: Verdict


class Archive:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._read: dict[Exhibit, BaseModel] = {}

    def exhibit(self, name: str, key: str) -> Exhibit | None:
        digest = self._run.digest(name, key)
        return Exhibit(name=name, key=key, sha256=digest) if digest else None

    def read(self, exhibit: Exhibit, kind: type[Model]) -> Model:
        if exhibit not in self._read:
            if self.exhibit(exhibit.name, exhibit.key) != exhibit:
                raise DamagedRecord(exhibit.name, exhibit.key)
            self._read[exhibit] = self._run.require(exhibit.name, kind, exhibit.key)
        record = self._read[exhibit]
        assert isinstance(record, kind)
        return record

    def runs(self, exhibits: Three) -> Runs:
        return Runs.of(*(self.read(exhibit, Audit) for exhibit in exhibits))

    def _compared(self, comparison: Comparison | None) -> Runs | None:
        if comparison is None:
            return None
        return replace(self.runs(comparison.audits), **comparison.model_dump(exclude={"audits"}))

    def case(self, dossier: Dossier) -> Case:
        ours, theirs = [self.read(exhibit, Rehearsal) for exhibit in dossier.rehearsals or ()] or (None, None)
        fixed = self.runs(dossier.fixed_random) if dossier.fixed_random else None
        return Case(
            real=replace(self.runs(dossier.real), also_steered=dossier.steerable),
            terms=dossier.terms,
            fixed_random=fixed and replace(fixed, fixed_random=True, also_steered=dossier.steerable),
            pairs=[self.read(exhibit, Pair) for exhibit in dossier.pairs],
            rehearsals=(ours, theirs) if ours and theirs else None,
            tests=self.read(dossier.tests, Tests) if dossier.tests else None,
            steered=self._compared(dossier.steered),
            lifted=self._compared(dossier.lifted),
            data_follows_weights=dossier.data_follows_weights,
            limits=tuple(dossier.limits),
            rules=dossier.rules,
        )
