"""A language model as the author of patches, as their reviewer, and as a source of priors."""

import re
from dataclasses import dataclass

from outpace.job.patch import Texts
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
    _characters: int = _SOURCE_CHARACTERS

    def draft(self, texts: Texts, tried: str, setback: Setback | None) -> Draft | None:
        """None when it has no idea left. `texts` has the most important file first. Raises NoAnswer."""
        files = {name: replies.shown(text) for name, text in texts.items()}
        prompt = prompts.render(
            "patch",
            allow=self.options.allow,
            most_lines=gates.MOST_LINES,
            instructions=self.options.restrictions.instructions,
            job=self.job,
            profile=self.profile,
            patterns=patterns.relevant("".join(files.values()), self.kinds),
            tried=tried,
            files=self._fitting(files),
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


def review(model: Model, options: Options, diff: str, result: str) -> tuple[bool, str]:
    """Whether the patch is void, and what was said. A reviewer can only take away, so silence changes nothing."""
    prompt = prompts.render("review", instructions=options.restrictions.instructions, diff=diff, result=result)
    try:
        text = model.ask(prompt).text
    except NoAnswer as silence:
        return False, f"not reviewed: {silence}"
    verdict = re.match(r"\W*(keep|void)\b(?! or)", replies.field(text, "verdict").lower())
    if verdict is None:
        return False, "not reviewed: the answer held no verdict"
    return verdict[1] == "void", replies.field(text, "reason") or "no reason was given"
