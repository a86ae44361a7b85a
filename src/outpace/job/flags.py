"""Sets one flag among a command's words."""

from outpace.job import shell
from outpace.job.spec import Setting, Value


def find(words: list[str], flag: str) -> list[int]:
    """Where the job's own arguments give `flag`. Parsers differ on `-` and `_`, so either matches."""
    wanted = flag.replace("_", "-")
    indexes = [i for i, word in enumerate(words) if word.partition("=")[0].replace("_", "-") == wanted]
    return [i for i in indexes if i > shell.entry_index(words)] or indexes


def edit(words: list[str], setting: Setting, value: Value) -> tuple[dict[int, str | None], list[str]]:
    """The words to replace (or drop, for None) and the words to add, so that `setting` has `value`."""
    assert setting.flag is not None
    if setting.style == "switch":
        wanted, unwanted = (setting.flag, setting.opposite) if value else (setting.opposite, setting.flag)
        dropped: dict[int, str | None] = dict.fromkeys(find(words, unwanted) if unwanted else [])
        return dropped, [wanted] if wanted and not find(words, wanted) else []
    replaced: dict[int, str | None] = {}
    for index in find(words, setting.flag):
        name, equals, _ = words[index].partition("=")
        if equals:
            replaced[index] = f"{name}={value}"
        elif index + 1 < len(words) and not words[index + 1].startswith(("--", "$@", "${@")):
            replaced[index + 1] = str(value)
        else:  # a boolean given bare, as Hugging Face allows
            replaced[index] = f"{name}={value}"
    if replaced:
        return replaced, []
    return {}, [f"{setting.flag}={value}"] if setting.style == "equals" else [setting.flag, str(value)]


def applied(words: list[str], setting: Setting, value: Value) -> list[str]:
    replaced, added = edit(words, setting, value)
    kept = [replaced.get(index, word) for index, word in enumerate(words)]
    return [word for word in kept if word is not None] + added
