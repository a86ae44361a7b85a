"""One finding of a profile: wasted time, a hot spot or a fault."""

from outpace.diagnose.location import Located

_MOST_SHARE = 0.99


class Finding(Located):
    kind: str
    title: str
    share: float = 0.0
    """The largest share of an update's time that fixing it could save."""
    advice: str
    wrong: bool = False
    """Whether it may affect the result. Such a finding is ranked before any gain."""

    @property
    def ceiling(self) -> float:
        """The largest speedup that fixing it could give."""
        return 1 / (1 - min(self.share, _MOST_SHARE))

    @property
    def sentence(self) -> str:
        return self.title + (f" ({self.location})" if self.location else "") + f". {self.advice}"


def ranked(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (not finding.wrong, -finding.share))
