"""The base class for the cases of functions, servers and scored runs."""

import abc

from outpace.verify.case import Terms
from outpace.verify.evidence import Record
from outpace.verify.score_types import Score
from outpace.verify.timing import Speedup
from outpace.verify.verdict import Verdict


class WholeCase(Record, abc.ABC):
    """A case that holds all of its own evidence.

    The journal stores it beside its verdict, so `verdict` may read nothing else.
    """

    terms: Terms
    rules_version: int = 1
    """The version of the rules that judge it. A new or changed check must branch on this."""

    @abc.abstractmethod
    def verdict(self) -> Verdict: ...

    @property
    @abc.abstractmethod
    def speedup(self) -> Speedup | None:
        """The interval that its timed pairs give."""

    @property
    def score(self) -> Score | None:
        return None
