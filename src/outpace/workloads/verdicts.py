"""Stores a verdict with the whole case that it came from, and derives it again."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from pydantic import BaseModel

from outpace.journal.store import Run
from outpace.journal.tables import Table
from outpace.verify.case import RULES, require_known
from outpace.verify.score_types import Score
from outpace.verify.timing import Speedup
from outpace.verify.verdict import Verdict
from outpace.verify.whole_case import WholeCase

AnyCase = TypeVar("AnyCase", bound=WholeCase)


class StoredVerdict(BaseModel, Generic[AnyCase], ser_json_inf_nan="constants"):
    case: AnyCase
    verdict: Verdict


@dataclass(frozen=True)
class Rederived:
    """A stored verdict, beside what its stored evidence gives now."""

    key: str
    stored: Verdict
    derived: Verdict
    speedup: Speedup | None
    score: Score | None = None


def _table(case_type: type[AnyCase]) -> Table[StoredVerdict[AnyCase]]:
    return Table("ruling", StoredVerdict[case_type])  # type: ignore[valid-type]


def judge_and_store(run: Run, case: WholeCase, key: str) -> Verdict:
    case.rules_version = RULES
    verdict = case.verdict()
    table = _table(type(case))
    run.put(table, table.model(case=case, verdict=verdict), key)
    return verdict


def rederive(run: Run, case_type: type[WholeCase]) -> Iterator[Rederived]:
    table = _table(case_type)
    for key in run.keys(table):
        stored = run.require(table, key)
        case = stored.case
        require_known(case.rules_version)
        yield Rederived(key, stored.verdict, case.verdict(), case.speedup, case.score)
