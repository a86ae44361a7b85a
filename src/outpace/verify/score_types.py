"""A score's change, with its interval."""

from typing import Literal

from pydantic import BaseModel, computed_field

Standing = Literal["better", "no_worse", "worse", "inconclusive"]


class Score(BaseModel):
    name: str
    baseline: float
    candidate: float
    """Both are means over the seeds."""
    gain: float
    low: float
    high: float
    """Of the gain, with 95% confidence. Positive is better, whichever way the score points."""
    margin: float
    seeds: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def standing(self) -> Standing:
        if self.low >= -self.margin:
            return "better" if self.low > 0 else "no_worse"
        return "worse" if self.high < -self.margin else "inconclusive"
