"""A language model as the author of patches, as their reviewer, and as a source of priors."""

import re
from dataclasses import dataclass

from outpace.job.patch import Texts
from outpace.job.spec import Job
from outpace.journal.records import Options
from outpace.patches import gates, patterns, prompts, replies
from outpace.patches.models.model import Model, NoAnswer, TooLong

_SOURCE_CHARACTERS, _FEWEST_CHARACTERS, _QUOTED_CHARACTERS = 80_000, 2_000, 6_000
_LEAST_PRIOR, _MOST_PRIOR = 0.3, 3.0
_REVIEW_TOKENS = 3000


@dataclass(frozen=True)
class Draft:
    """A patch as its author gave it: as text, or as edited files."""

    text: str
    title: str = ""
    reason: str = ""
    files: Texts | None = None

    def applied_to(self, texts: Texts) -> Texts:
        """Raises Refused."""
        if self.files:
            return texts | {name: replies.restored(texts[name], text) for name, text in self.files.items()}
        return replies.applied(self.text, texts)


@dataclass(frozen=True)
class Setback:
    reply: str
    feedback: str


@dataclass
class Author:
    model: Model
    options: Options
    job: str
    profile: str
    kinds: list[str]
    """Of the profile's findings."""
    work: Job
    direction: str = ""
    _characters: int = _SOURCE_CHARACTERS

    def briefing(self, texts: Texts) -> dict[str, object]:
        files = {name: replies.shown(text) for name, text in texts.items()}
        return {
            "goal": goal_of(self.work),
            "kind": self.work.kind,
            "instructions": self.options.restrictions.instructions,
            "job": self.job,
            "profile": self.profile,
            "patterns": patterns.relevant("".join(files.values()), self.kinds),
            "files": self._fitting(files),
        }

    def draft(self, texts: Texts, tried: str, setback: Setback | None) -> Draft | None:
        """None when it has no idea left. `texts` has the most important file first. Raises NoAnswer."""
        files = {name: replies.shown(text) for name, text in texts.items()}
        prompt = prompts.render(
            "patch",
            **self.briefing(texts),
            allow=self.options.allow,
            most_lines=gates.MOST_LINES,
            direction=self.direction,
            tried=tried,
            failure=setback and Setback(setback.reply[:_QUOTED_CHARACTERS], setback.feedback[:_QUOTED_CHARACTERS]),
            edits_files=self.model.edits_files,
        )
        try:
            answer = self.model.ask(prompt, files, spare_tokens=_REVIEW_TOKENS)
        except TooLong:
            self._characters = min(self._characters, sum(map(len, files.values()))) // 2
            if self._characters < _FEWEST_CHARACTERS:
                raise
            return self.draft(texts, tried, setback)
        if not answer.files and re.match(r"\W*NONE\b(?!.*(SEARCH|@@))", answer.text, re.DOTALL):
            return None
        return Draft(answer.text, replies.field(answer.text, "title"), replies.field(answer.text, "why"), answer.files)

    def _fitting(self, files: Texts) -> Texts:
        room, fitting = self._characters, Texts()
        for name, text in files.items():
            if len(text) <= room or not fitting:
                fitting[name] = text if len(text) <= room else text[: text.rfind("\n", 0, room)] + "\n# (cut here)"
                room -= len(text)
        return fitting

    def priors(self, changes: list[str]) -> dict[int, float]:
        """The expected speedup of some changes, by their index."""
        listed = "\n".join(f"{number}. {change}" for number, change in enumerate(changes, 1))
        try:
            prompt = prompts.render("priors", job=self.job, profile=self.profile, changes=listed)
            text = self.model.ask(prompt, most_tokens=2000).text
        except NoAnswer:
            return {}
        found = re.findall(r"^\W{0,4}(\d{1,3})\W{0,2}: *(\d{1,3}(?:\.\d+)?)x?\b", text, re.MULTILINE)
        gains = {int(number) - 1: float(gain) for number, gain in found}
        return {i: gain for i, gain in gains.items() if 0 <= i < len(changes) and _LEAST_PRIOR <= gain <= _MOST_PRIOR}


def goal_of(job: Job) -> str:
    if job.metric is None:
        subject = {"training": "PyTorch training job", "serving": "server", "function": "PyTorch function"}[job.kind]
        return f"make this {subject} faster and leave what it computes unchanged"
    name, target = job.metric.name, job.metric.target
    if job.metric.objective == "score":
        return f"{'raise' if job.metric.maximize else 'lower'} this job's held-out {name}" + " in a fixed time" * bool(
            job.metric.run_seconds
        )
    measure = "less time" if job.metric.objective == "time" else "fewer updates"
    return f"make this job take {measure} " + (
        f"with no worse {name}" if target is None else f"to reach {name} {target:g}"
    )


def review(model: Model, options: Options, job: Job, diff: str, result: str, direction: str = "") -> tuple[str, str]:
    """`keep`, `void` or `stray`, and what was said. A reviewer can only take away, so silence changes nothing."""
    about = {"goal": goal_of(job), "kind": job.kind, "instructions": options.restrictions.instructions}
    try:
        text = model.ask(prompts.render("review", **about, direction=direction, diff=diff, result=result)).text
    except NoAnswer as silence:
        return "keep", f"not reviewed: {silence}"
    verdict = re.match(r"\W*(keep|void|stray)\b(?! or|, void)", replies.field(text, "verdict").lower())
    if verdict is None:
        return "keep", "not reviewed: the answer held no verdict"
    return verdict[1], replies.field(text, "reason") or "no reason was given"
