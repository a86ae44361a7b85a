"""The knowledge base: short patterns of optimisation, built in or learnt. Each learnt one is a YAML file."""

import io
import math
import os
import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from outpace.diagnose.finding import Finding
from outpace.errors import OutpaceError
from outpace.experience.bank import home
from outpace.job.patch import Patch
from outpace.nesting import load_yaml
from outpace.patches import prompts, replies
from outpace.patches.models.model import Model

_MOST_IN_A_PROMPT, _MOST_BYTES, _DISTILLED_CHARACTERS = 6, 1 << 16, 24_000


class Pattern(BaseModel, extra="forbid"):
    format: Literal[1] = 1
    name: str
    when: str
    how: str
    check: str
    signs: list[str] = []
    """Words in code, or kinds of finding, that suggest it."""
    origin: str = "built in"

    @property
    def key(self) -> str:
        return re.sub(r"\W+", "-", self.name.lower()).strip("-")[:60] or "pattern"


def folder() -> Path:
    return home() / "patterns"


def known() -> tuple[list[Pattern], list[str]]:
    """All patterns, and why some files could not be read. A learnt one replaces a built-in one of its name."""
    text = resources.files("outpace.patches").joinpath("patterns.yaml").read_text(encoding="utf-8")
    found, problems = [Pattern(**entry) for entry in YAML(typ="safe", pure=True).load(text)], []
    for path in sorted(folder().glob("*.yaml")):
        try:
            if path.stat().st_size > _MOST_BYTES:
                raise ValueError("it is larger than 64 KiB")
            found.append(Pattern.model_validate(load_yaml(path.read_bytes())))
        except ValidationError as error:
            first = error.errors()[0]
            newer = first["loc"] == ("format",) and type(first["input"]) is int
            problems.append(f"{path}: {'its format needs a newer Outpace' if newer else first['msg']} {first['loc']}")
        except (OSError, YAMLError, ValueError) as error:
            problems.append(f"{path}: {' '.join(str(error).split())[:200]}")
    return list({pattern.key: pattern for pattern in found}.values()), problems


def relevant(code: str, kinds: list[str]) -> list[Pattern]:
    def fit(pattern: Pattern) -> float:
        return sum(2 * (sign in kinds) + (sign in code) for sign in pattern.signs) / math.sqrt(len(pattern.signs) + 1)

    return sorted(filter(fit, known()[0]), key=fit, reverse=True)[:_MOST_IN_A_PROMPT]


def store(pattern: Pattern) -> None:
    stream, path = io.StringIO(), folder() / f"{pattern.key}.yaml"
    YAML().dump(pattern.model_dump(), stream)
    partial = path.with_suffix(f".{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(stream.getvalue(), encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise OutpaceError(
            f"Cannot write {path}: {error.strerror}.", "Set OUTPACE_HOME to a folder of yours."
        ) from None


def forget(key: str) -> bool:
    paths = [path for path in folder().glob("*.yaml") if path.stem == key]
    for path in paths:
        path.unlink()
    return bool(paths)


def from_its_author(patch: Patch, findings: list[Finding]) -> Iterator[Pattern]:
    """Without a model to distil it, a patch that says why it is faster speaks for itself."""
    if patch.reason:
        calls = re.findall(r"\b(?:torch|F|nn)\.[\w.]+", " ".join(edit.text for edit in patch.edits))
        signs = list(dict.fromkeys([*(finding.kind for finding in findings[:1]), *calls]))[:8]
        when = f"The profile's first finding is {findings[0].kind}." if findings else "As its name says."
        check = "Compare the gradients with the original's."
        yield Pattern(
            name=patch.title, when=when, how=patch.reason, check=check, signs=signs, origin="a verified patch"
        )


def distil(model: Model, text: str, origin: str, is_patch: bool) -> Iterator[Pattern]:
    """Raises NoAnswer."""
    answer = model.ask(prompts.render("distil", text=text[:_DISTILLED_CHARACTERS], is_patch=is_patch)).text
    for part in re.split(r"(?im)^(?=[#*\- ]*NAME\**:)", answer[: replies.MOST_CHARACTERS])[1:4]:
        name, when, how, check, signs = (replies.field(part, key) for key in ("name", "when", "how", "check", "signs"))
        if name and when and how and name != "a few words":
            words = re.findall(r"[A-Za-z_][\w.]{2,39}", signs)[:8]
            yield Pattern(name=name[:80], when=when, how=how, check=check, signs=words, origin=origin)
