"""Keeps secrets out of the journal, `outpace.yaml` and reports."""

import os
import re

PLACEHOLDER = re.compile(r"\$\{(OUTPACE_SECRET_\w+)\}")

_NAME = (
    r"(?:(?:hub|hf|auth|access|api|github|gh)[-_]?token|secret|passw(?:or)?d"
    r"|(?:api|access|wandb)[-_]?key)"
)
_SECRET_NAME = re.compile(rf"(?:^-*token|{_NAME})$", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(r"TOKEN$|SECRET|PASSW|_KEY$|CREDENTIAL", re.IGNORECASE)
_SECRET_VALUE = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|AKIA[A-Z0-9]{16})"
    r"|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)"
)
_ASSIGNED = re.compile(
    rf"(?i)((?:{_NAME}|--token)[\"']?(?:\s*[=:]\s*|[ \t]+)[\"']?)(?![$\"'])[^\s\"',;|&]{{8,}}"
)
# Secrets in source code: a long literal of letters and digits (_LITERAL) on a line that mentions a
# key (_KEY_LINE), and the lines of a PEM block (_BARE).
_KEY_LINE = re.compile(
    r"(?i)^.{0,400}?(?:key|token|secret|passw(?:or)?d)(?![a-z]).*$", re.MULTILINE
)
_LITERAL = re.compile(
    r"(?<=[\"'])(?=[\w-]*\d)(?=[\w-]*[A-Za-z])(?=[\w-]*[A-Za-z\d]{14})[\w-]{16,}(?=[\"'])"
)
_BARE = re.compile(
    r"(?m)^([-+]?[ \t]*[\"']?)(?=\S*\d)(?=\S*[a-z])(?!/)[A-Za-z\d+/=]{32,}(?=(?:\\n)?[\"']?[,)]?$)"
)
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def redact(text: str) -> str:
    """Remove secrets and terminal control codes from text that comes from a job or its files."""
    text = without_known_secrets(text)
    text = _KEY_LINE.sub(lambda line: _LITERAL.sub("[redacted]", line[0]), text)
    text = _BARE.sub(r"\1[redacted]", text)
    text = _SECRET_VALUE.sub("[redacted]", text)
    text = _ASSIGNED.sub(r"\1[redacted]", text)
    return _CONTROL.sub("", text)


def without_known_secrets(text: str) -> str:
    """Remove the values of this process's secret variables, and nothing that only looks secret."""
    for value in _secret_variables(8).values():
        text = text.replace(value, "[redacted]")
    return text


def _secret_variables(shortest: int) -> dict[str, str]:
    named = {name: value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name)}
    return {
        name: value
        for name, value in named.items()
        if len(value) >= shortest and not value.startswith("/")
    }


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _SECRET_VARIABLE.search(name))


def hide_in_environment(words: list[str]) -> list[str]:
    """Move each secret of a command into this process's environment, leaving a placeholder."""
    hidden: list[str] = []
    for previous, word in zip(["", *words], words, strict=False):
        name, equals, value = word.partition("=")
        named = _SECRET_NAME.search(name) or (name.isupper() and _SECRET_VARIABLE.search(name))
        if name == "--export" or previous == "--export":  # Slurm's list of variables
            if equals:
                start = f"{name}=" if name == "--export" else ""
                parts = word[len(start) :].split(",")
                word = start + ",".join(hide_in_environment([part])[0] for part in parts)
        elif equals and named and " " not in name and len(value) >= 8:
            word = f"{name}={_stash(name, value)}"
        elif (
            previous.startswith("-")
            and _SECRET_NAME.search(previous)
            and len(word) >= 8
            and word[0] != "-"
        ):
            word = _stash(previous, word)
        elif " " in word:  # a script, as in `bash -c`
            word = _ASSIGNED.sub(
                lambda found: found[1] + _stash(found[1], found[0][len(found[1]) :]), word
            )
        word = _SECRET_VALUE.sub(lambda found: _stash(f"word_{len(hidden)}", found[0]), word)
        # Find the secrets that the shell has expanded, as in `--login $MY_TOKEN`. Short values,
        # such as SORT_KEY's, are skipped because they may match by chance.
        for variable, secret in sorted(_secret_variables(16).items()):
            if secret in PLACEHOLDER.sub("", word):
                word = word.replace(
                    secret, _stash(variable.removeprefix("OUTPACE_SECRET_"), secret)
                )
        hidden.append(word)
    return hidden


def _stash(name: str, secret: str) -> str:
    """Store `secret` in an environment variable named after `name`, and return its placeholder."""
    if PLACEHOLDER.fullmatch(secret):
        return secret
    variable = "OUTPACE_SECRET_" + re.sub(r"\W+", "_", name).strip("_").upper()
    while os.environ.setdefault(variable, secret) != secret:
        variable += "_"
    return f"${{{variable}}}"
