"""A score's change, with its interval."""

from typing import Literal

from pydantic import BaseModel, computed_field

Standing = Literal["better", "no_worse", "worse", "inconclusive"]


class Score(BaseModel):
    name: str
    baseline: float
    candidate: float
    """The candidate's mean score over the seeds, as `baseline` is the baseline's."""
    gain: float
    low: float
    high: float
    """The upper end of the gain's 95% interval, whose lower end is `low`.

    A positive gain is better, whether the score is maximized or minimized.
    """
    margin: float
    """How much worse still counts as no worse."""
    seeds: int

    @computed_field  # type: ignore[prop-decorator]
    @property
    def standing(self) -> Standing:
        if self.low >= -self.margin:
            return "better" if self.low > 0 else "no_worse"
        return "worse" if self.high < -self.margin else "inconclusive"
