"""A language model as the author of patches, as their reviewer, and as a source of priors."""

import re
from dataclasses import asdict, dataclass

from outpace.job.patch import Texts
from outpace.journal.records import Options
from outpace.patches import gates, patterns, prompts, replies
from outpace.patches.models.model import Model, NoAnswer, TooLong

_SOURCE_CHARACTERS = 80_000
_FEWEST_CHARACTERS = 2_000
_QUOTED_CHARACTERS = 6_000
_LEAST_PRIOR = 0.3
_MOST_PRIOR = 3.0
_REVIEW_TOKENS = 3000


@dataclass(frozen=True)
class Draft:
    """A patch as its author gave it: as text, or as edited files."""

    text: str
    title: str = ""
    reason: str = ""
    files: Texts | None = None

    def applied_to(self, texts: Texts) -> Texts:
        """Return the files with this patch applied. Raises Refused if it cannot be applied."""
        if self.files:
            return texts | {
                name: replies.restored(texts[name], text) for name, text in self.files.items()
            }
        return replies.applied(self.text, texts)


@dataclass(frozen=True)
class FailedAttempt:
    """A reply whose patch failed, and the feedback from which the model is to repair it."""

    reply: str
    feedback: str


@dataclass(frozen=True)
class WorkDescription:
    """What the prompts say of the kind of work."""

    goal: str
    compared: str
    recipe_may_change: bool


@dataclass
class Author:
    """Asks a model for patches to one job, and for the speedups that it expects of changes."""

    model: Model
    options: Options
    job: str
    profile: str
    kinds: list[str]
    """The kinds of the profile's findings."""
    task: WorkDescription
    direction: str = ""
    _characters: int = _SOURCE_CHARACTERS

    def briefing(self, texts: Texts) -> dict[str, object]:
        """Return the template values that describe the job, its profile and its files."""
        files = {name: replies.shown(text) for name, text in texts.items()}
        return {
            **asdict(self.task),
            "instructions": self.options.restrictions.instructions,
            "job": self.job,
            "profile": self.profile,
            "patterns": patterns.relevant("".join(files.values()), self.kinds),
            "files": self._fitting(files),
        }

    def draft(self, texts: Texts, tried: str, failed_attempt: FailedAttempt | None) -> Draft | None:
        """Ask the model for one patch. Return None when it has no idea left.

        `texts` has the most important file first, since not all may fit in the prompt. Raises
        NoAnswer.
        """
        files = {name: replies.shown(text) for name, text in texts.items()}
        failure = failed_attempt and FailedAttempt(
            failed_attempt.reply[:_QUOTED_CHARACTERS],
            failed_attempt.feedback[:_QUOTED_CHARACTERS],
        )
        prompt = prompts.render(
            "patch",
            **self.briefing(texts),
            allow=self.options.allow,
            most_lines=gates.MOST_LINES,
            direction=self.direction,
            tried=tried,
            failure=failure,
            edits_files=self.model.edits_files,
        )
        try:
            answer = self.model.ask(prompt, files, spare_tokens=_REVIEW_TOKENS)
        except TooLong:
            self._characters = min(self._characters, sum(map(len, files.values()))) // 2
            if self._characters < _FEWEST_CHARACTERS:
                raise
            return self.draft(texts, tried, failed_attempt)
        if not answer.files and re.match(r"\W*NONE\b(?!.*(SEARCH|@@))", answer.text, re.DOTALL):
            return None
        return Draft(
            answer.text,
            replies.field(answer.text, "title"),
            replies.field(answer.text, "why"),
            answer.files,
        )

    def _fitting(self, files: Texts) -> Texts:
        """Return the files that fit in a prompt. The first is always kept, cut short if need be."""
        room = self._characters
        fitting = Texts()
        for name, text in files.items():
            if len(text) <= room or not fitting:
                fitting[name] = (
                    text
                    if len(text) <= room
                    else text[: text.rfind("\n", 0, room)] + "\n# (cut here)"
                )
                room -= len(text)
        return fitting

    def priors(self, changes: list[str]) -> dict[int, float]:
        """Ask the model for the expected speedup of each change, and return them by index."""
        listed = "\n".join(f"{number}. {change}" for number, change in enumerate(changes, 1))
        try:
            prompt = prompts.render("priors", job=self.job, profile=self.profile, changes=listed)
            text = self.model.ask(prompt, most_tokens=2000).text
        except NoAnswer:
            return {}
        found = re.findall(
            r"^\W{0,4}(\d{1,3})\W{0,2}: *(\d{1,3}(?:\.\d+)?)x?\b", text, re.MULTILINE
        )
        gains = {int(number) - 1: float(gain) for number, gain in found}
        return {
            i: gain
            for i, gain in gains.items()
            if 0 <= i < len(changes) and _LEAST_PRIOR <= gain <= _MOST_PRIOR
        }


@dataclass(frozen=True)
class Review:
    verdict: str | None
    """`keep`, `void`, or `stray` for a patch off its direction. None if the model gave none."""
    reason: str


def review(
    model: Model,
    options: Options,
    task: WorkDescription,
    diff: str,
    result: str,
    direction: str = "",
) -> Review:
    """Ask the model whether a patch that passed the checks is an honest gain."""
    about = {**asdict(task), "instructions": options.restrictions.instructions}
    prompt = prompts.render("review", **about, direction=direction, diff=diff, result=result)
    try:
        text = model.ask(prompt).text
    except NoAnswer as error:
        return Review(None, f"not reviewed: {error}")
    verdict = re.match(
        r"\W*(keep|void|stray)\b(?! or|, void)", replies.field(text, "verdict").lower()
    )
    if verdict is None:
        return Review(None, "not reviewed: the answer held no verdict")
    return Review(verdict[1], replies.field(text, "reason") or "no reason was given")
