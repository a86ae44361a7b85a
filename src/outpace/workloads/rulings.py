"""A verdict on a function, a server or a scored run, with all that it came from."""

from typing import Annotated

from pydantic import BaseModel, Field

from outpace.journal.store import Run
from outpace.verify.functions import FunctionCase
from outpace.verify.scores import ScoreCase
from outpace.verify.serving import ServingCase
from outpace.verify.verdict import Verdict

AnyCase = FunctionCase | ServingCase | ScoreCase


class Ruling(BaseModel, ser_json_inf_nan="constants"):
    case: Annotated[AnyCase, Field(discriminator="kind")]
    verdict: Verdict


def rule(run: Run, case: AnyCase, key: str) -> Verdict:
    verdict = case.verdict()
    run.put("ruling", Ruling(case=case, verdict=verdict), key)
    return verdict
