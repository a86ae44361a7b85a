"""Makes one scored run: the job in one sandbox, then its evaluator in another.

Of the job's output, the evaluator gets only the files that it saved.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from outpace.job.command import Command
from outpace.job.kinds import Metric
from outpace.job.spec import Job
from outpace.job.variant import Variant
from outpace.journal import tables
from outpace.run.failures.failure import LaunchFailed
from outpace.verify.evidence import Machine
from outpace.verify.scores import Scored
from outpace.workloads import helpers
from outpace.workloads.context import Context
from outpace.workloads.metric import language

_SUPERVISOR = "outpace.workloads.metric.supervisor"
_MOST_SAVED_BYTES = 4 << 30
_CODE = (".py", ".pyc", ".sh", ".so")


def _named_paths(project: Path, wanted: Metric | None) -> list[Path]:
    if wanted is None or not wanted.is_evaluated:
        return []
    words = Command.from_text(wanted.evaluator).words if wanted.evaluator else ("", wanted.held_out)
    paths = [
        (project / word.rpartition("=")[2][:1000]).resolve()
        for word in words[0 if "/" in words[0] else 1 :]
        if word
    ]
    return [path for path in paths if path.exists() and not path.name.startswith("python")]


def evaluators_files(project: Path, wanted: Metric | None) -> list[Path]:
    """Return the held-out text, or the scripts and data that the evaluator's command names."""
    return [
        path
        for path in _named_paths(project, wanted)
        if path.is_file()
        and (
            path.suffix in _CODE or not path.is_relative_to(project) or (wanted and wanted.held_out)
        )
    ]


def left_readable(project: Path, wanted: Metric) -> list[Path]:
    """Return the evaluator's paths that are not hidden from the job.

    These are folders, and data inside the project: the job may need them, or save to them.
    """
    hidden = evaluators_files(project, wanted)
    return [path for path in _named_paths(project, wanted) if path not in hidden]


def hidden_paths(project: Path, wanted: Metric | None) -> list[Path]:
    """Return the evaluator's files, and the git folders whose history may hold them."""
    files = evaluators_files(project, wanted)
    histories = {
        parent / ".git" for file in files for parent in file.parents if (parent / ".git").exists()
    }
    return [*files, *sorted(histories)]


@dataclass(frozen=True)
class ScoredRuns:
    context: Context
    job: Job
    wanted: Metric

    def run(self, variant: Variant, seed: int, deadline: float | None = None) -> Scored:
        wanted = self.wanted
        project = self.context.workspace.project
        hidden = evaluators_files(project, wanted)
        stops_at_target = wanted.objective != "score" and not wanted.is_evaluated
        mode = helpers.in_our_python(_SUPERVISOR, count_updates=wanted.objective == "updates")
        with helpers.started(
            self.context,
            self.job,
            replace(variant, hidden=tuple(hidden_paths(project, wanted))),
            mode,
            deadline,
        ) as launch:
            if not self.context.run.has(tables.MACHINE):
                self.context.run.put(
                    tables.MACHINE, Machine.model_validate(helpers.ask(launch, "describe"))
                )
            order = {"seed": seed, "name": wanted.name, "maximize": wanted.maximize}
            found = helpers.ask(
                launch,
                "run",
                **order,
                seconds=wanted.run_seconds,
                target=wanted.target if stops_at_target else None,
            )
            saved = launch.written(_MOST_SAVED_BYTES) if wanted.is_evaluated else {}
            output = launch.output()
        if wanted.is_evaluated:
            saved = {
                name: data
                for name, data in saved.items()
                if not name.endswith(_CODE) and project / name not in hidden
            }
            if not saved:
                raise _failure("saved nothing in its folder for the evaluator", output, variant)
            found["value"], found["leak"] = self._evaluate(
                replace(variant, files=variant.files | saved), variant, seed, deadline
            )
        if found["value"] is None:
            raise _failure(f"printed no value of {wanted.name}", output, variant)
        if wanted.objective == "updates" and not found["updates"]:
            raise _failure("never stepped a torch optimizer", output, variant)
        return Scored(
            seed=seed,
            reached=math.isfinite(found["value"]) and wanted.reaches(found["value"]),
            **found,
        )

    def _evaluate(
        self, saved: Variant, of: Variant, seed: int, deadline: float | None
    ) -> tuple[float | None, str | None]:
        """Return the score of what the job saved, and any sign that its model sees later bytes."""
        wanted = self.wanted
        project = self.context.workspace.project
        own = {
            name: data
            for name, data in saved.files.items()
            if project / name not in evaluators_files(project, wanted)
        }
        try:
            if wanted.predictor:
                command = Command(words=(wanted.predictor,), environment=saved.command.environment)
                variant = Variant(command, own, saved.sealed, tuple(hidden_paths(project, wanted)))
                mode = helpers.in_the_jobs_python(wanted.python, "predicting")
                with helpers.started(self.context, self.job, variant, mode, deadline) as launch:
                    return language.bits_per_byte(
                        launch, language.held_out(project / wanted.held_out)
                    )
            variant = Variant(Command.from_text(wanted.evaluator), own, saved.sealed)
            with helpers.started(
                self.context, self.job, variant, helpers.in_our_python(_SUPERVISOR), deadline
            ) as launch:
                answer = helpers.ask(
                    launch,
                    "run",
                    seed=seed,
                    name=wanted.name,
                    seconds=None,
                    target=None,
                    maximize=False,
                )
                return answer["value"], None
        except LaunchFailed as failure:
            failure.variant_key = of.key
            failure.summary = f"could not be evaluated: the evaluator {failure.summary}"
            raise


def _failure(detail: str, output: str, variant: Variant) -> LaunchFailed:
    failure = LaunchFailed("crashed", detail, output)
    failure.variant_key = variant.key
    return failure
