"""Turns a plain-language instruction into restrictions. Nothing in one can allow more than was allowed."""

import re
from pathlib import PurePath

from outpace.job.restrictions import TOPICS, Restrictions
from outpace.job.spec import Job
from outpace.patches import prompts
from outpace.patches.models.model import Model, NoAnswer
from outpace.units import parse_bytes

_CLAUSE_END = re.compile(r"[;!\n]|\.(?:\s|$)|,\s|\s(?:and|but|or|nor)\s")
_FORBIDS = re.compile(
    r"\b(don'?t|do not|never|not|no|avoid|without|leave|keep|lock|freeze|off[ -]limits|hands off|mustn'?t|can'?t|cannot"
    r"|untouched|unchanged|must stay)\b"
)
_ANOTHER_VERB = re.compile(r"\b(try|use|make|focus|prefer|allow|feel|you (may|can)|speed|optimi[sz]e|stay|go|look)\b")
_SIZE = re.compile(r"(\d+(?:[.,]\d+)?) ?([kmgt])(i?b|ig(?:abyte)?s?|)\b")
_AT_MOST = re.compile(
    r"under|below|less|at most|within|max|limit|cap|exceed|more than|above|over|fit|only|<|memory|ram"
)
_BITWISE = re.compile(r"bit[ -]?(wise|for[ -]bit|exact|identical)|exactly the same|identical (numbers|results)")
_PRECISION = re.compile(r"precision|bf16|bfloat16|fp16|fp8|tf32|fp32|float32|dtype|autocast|\bamp\b")
_CODE = re.compile(
    r"(?:(?:change|touch|edit|modify|patch|leave|no) (?:the |my |any |our )?)(code|source|patch|rewrite)"
)
_ONLY_SETTINGS = re.compile(r"(settings|flags|config\w*) only|only (\w+ )?(the )?(settings|flags|config)")


def read(text: str, job: Job, model: Model | None) -> tuple[Restrictions, list[str], list[str]]:
    """The restrictions, the prohibitions that gave none, and the other clauses that gave none."""
    found, forbids, unclear, wishes = Restrictions(instructions=[text]), False, list[str](), list[str]()
    for clause in filter(None, map(str.strip, _CLAUSE_END.split(text.replace("\u2019", "'")))):
        # "Don't touch the loader or the optimizer" forbids both.
        forbids = bool(_FORBIDS.search(clause.lower())) or (forbids and not _ANOTHER_VERB.search(clause.lower()))
        own = _by_rule(clause.lower(), forbids, job)
        found = found.joined(own)
        if not own.described:
            (unclear if forbids or re.search(r"\bonly\b", clause.lower()) else wishes).append(clause)
    return found.joined(_by_model(text, job, model)) if unclear and model else found, unclear, wishes


def _by_rule(clause: str, forbids: bool, job: Job) -> Restrictions:
    if (amount := _SIZE.search(clause)) and _AT_MOST.search(clause) and float(amount[1].replace(",", ".")):
        unit = amount[2] + ("ib" if amount[3] == "ib" else "b")
        return Restrictions(memory_cap_bytes=parse_bytes(amount[1].replace(",", ".") + unit))
    if _BITWISE.search(clause) and not re.search(r"\b(need(n't| not)|no need|not (need|have to))", clause):
        return Restrictions(allow="bitwise")
    if _ONLY_SETTINGS.search(clause) or (forbids and _CODE.search(clause)):
        return Restrictions(no_patches=True)
    words = {word.strip("`'\"()").removeprefix("./").rstrip("/") for word in clause.split()}
    files = [name for name in _files(job) if _is_named(name, words)]
    if not forbids:
        return Restrictions(files=[n for n in job.editable if n not in files] if files and "only" in words else [])
    settings = [n for n, s in job.settings.items() if {n.lower(), s.spelling.lower()} & words]
    rest = re.sub(r"\S+\.\w+(?<!torch\.compile)\b", "", clause) if files else clause
    topics = [topic for topic, (spoken, _) in TOPICS.items() if re.search(rf"\b({spoken})\b", rest)]
    return Restrictions(
        files=files, settings=settings, topics=topics, allow="rounding" if _PRECISION.search(clause) else None
    )


def _files(job: Job) -> list[str]:
    return list(dict.fromkeys([*job.editable, *(setting.file for setting in job.settings.values() if setting.file)]))


def _is_named(name: str, words: set[str]) -> bool:
    path = PurePath(name.lower())
    return bool({str(path), path.name, *map(str, path.parents[:-1])} & words)


def _by_model(text: str, job: Job, model: Model) -> Restrictions:
    """Only names that exist are taken from the answer."""
    known = {"file": _files(job), "setting": list(job.settings), "topic": list(TOPICS)}
    try:
        answer = model.ask(prompts.render("instruction", instruction=text, known=known), most_tokens=300).text
    except NoAnswer:
        return Restrictions()
    locks = {(kind.lower(), name.strip("`* .")) for kind, name in re.findall(r"(?i)LOCK (\w+):? (.+)", answer)}
    files, settings, topics = ([name for name in names if (kind, name) in locks] for kind, names in known.items())
    return Restrictions(files=files, settings=settings, topics=topics)
