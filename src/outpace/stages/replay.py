"""The search that `optimize` uses, against recorded runs. It learns a row's result only by trying that row."""

from pathlib import Path

from outpace.experience import retrieval, sharing
from outpace.experience.retrieval import Entry
from outpace.experience.sweeps import Task
from outpace.search.beliefs import Problem
from outpace.search.strategy import Search


def problem_of(task: Task, table: Path, experience: list[Path]) -> Problem:
    """A table that is its own experience lends its other tasks."""
    known = [
        Entry.of(study)
        for path in experience
        for study in sharing.read(path)
        if not (path.samefile(table) and study.id == task.study().id)
    ]
    return retrieval.problem(task.profile, task.space, known)


def replay(task: Task, problem: Problem, trials: int, seed: int) -> list[int]:
    """The rows that were tried, in order."""
    rows = {row.tobytes(): index for index, row in reversed(list(enumerate(task.space.rows(task.points))))}
    search, tried = Search(problem, trials, seed), list[int]()
    while len(tried) < trials and (proposal := search.ask()):
        tried.append(rows[task.space.rows([proposal.point])[0].tobytes()])
        search.tell(proposal.point, task.results[tried[-1]])
    repeats = sorted(set(range(len(task.points))) - set(tried))  # left only once every configuration was tried
    return tried + repeats[: trials - len(tried)]
