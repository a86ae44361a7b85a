"""One thing that a profile has to say."""

from pydantic import BaseModel

_MOST_SHARE = 0.99


class Finding(BaseModel):
    kind: str
    title: str
    place: str = ""
    share: float = 0.0
    """The most of an update's time that mending it could save."""
    advice: str
    wrong: bool = False
    """It bears on the result, and so comes before any gain."""

    @property
    def ceiling(self) -> float:
        return 1 / (1 - min(self.share, _MOST_SHARE))

    @property
    def sentence(self) -> str:
        return self.title + (f" ({self.place})" if self.place else "") + f". {self.advice}"


def ranked(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: (not finding.wrong, -finding.share))
