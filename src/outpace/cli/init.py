from typing import Annotated

import typer

from outpace.cli import common, kinds


@kinds.with_work
def init(
    words: common.Words = None,
    force: Annotated[bool, typer.Option("--force", help="Replace an existing outpace.yaml.")] = False,
    time: common.Time = common.DEFAULT_TIME,
    isolation: common.Isolation = common.IsolationName.auto,
    as_json: common.Json = False,
    *,
    work: kinds.Work,
) -> None:
    """Write outpace.yaml: what may change in this job, and what is locked."""
    from outpace.job import yaml_file
    from outpace.job.command import Command
    from outpace.stages import init as stage

    command = Command.from_words(words or [])
    with common.session(time, isolation) as session:
        job, problem = stage.init(session, command, force, work)
    if problem:
        warning = "The file lists only what could be learnt without training."
        common.say(problem.cause, f"{warning} {problem.next_step}", stderr=True)
    if as_json:
        path = str(common.project() / yaml_file.NAME)
        common.print_json(path=path, observed=problem is None, job=job.model_dump(mode="json", exclude_none=True))
    else:
        print(f"Wrote {yaml_file.NAME}. Edit it if you like, then run `outpace doctor` or `outpace search`.\n")
        common.say(yaml_file.text(job).rstrip())
