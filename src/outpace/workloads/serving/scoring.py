"""Has the model itself score answers, where a server's log-probabilities do not settle them."""

import contextlib

from outpace.errors import OutpaceError
from outpace.job import servers
from outpace.job.command import Command
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.run.failures.failure import LaunchFailed
from outpace.verify.answers import Rescored, key_of
from outpace.verify.replies import Answer
from outpace.workloads import helpers
from outpace.workloads.context import Context
from outpace.workloads.serving.requests import Body


def rescored(
    context: Context, job: Job, baseline: Command, asked: list[tuple[Body, Answer]]
) -> dict[str, Rescored]:
    """Return the scores of these answers by key. If no model loads here, there are none."""
    assert job.serving is not None
    named = [job.serving.scorer, *servers.model_names(baseline), asked[0][0].get("model")]
    plausible = (name for name in named if name and servers.may_be_a_model(name))
    model = next(plausible, job.serving.scorer)
    found: dict[str, Rescored] = {}
    if not model:
        return found
    context.progress.doing(f"rescoring with {model}")
    distinct = {key_of(answer): (body, answer) for body, answer in asked}
    with contextlib.suppress(LaunchFailed, OutpaceError), context.spending("audit"):
        mode = helpers.in_the_jobs_python(job.serving.python, "rescoring")
        with helpers.started(context, job, Variant(Command(words=(model,))), mode) as launch:
            for name, (body, answer) in distinct.items():
                reply = answer.model_dump(include={"text", "parts", "finish"})
                if scores := helpers.ask(launch, "score", body=body, **reply):
                    found[name] = Rescored(**scores)
    return found
