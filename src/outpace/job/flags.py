"""Sets one flag among a command's words."""

from dataclasses import dataclass, field

from outpace.job import launchers, shell
from outpace.job.spec import Setting, Value


@dataclass
class WordEdit:
    """The changes to a command's words that give one setting a value."""

    replaced: dict[int, str | None] = field(default_factory=dict)
    """The new words, by index. None drops a word."""
    added: list[str] = field(default_factory=list)
    after: int = -1
    """The index of the word that the added ones follow."""


def find(words: list[str], flag: str, launcher: bool = False) -> list[int]:
    """Return the indexes at which the job's own arguments, or its launcher's, give `flag`.

    Parsers differ on `-` and `_`, so either matches.
    """
    wanted = flag.replace("_", "-")
    entry = shell.entry_index(words)
    indexes = [
        i
        for i, word in enumerate(words)
        if word[:1] == flag[:1] and word.partition("=")[0].replace("_", "-") == wanted
    ]
    if launcher:
        return [i for i in indexes if i < entry]
    prefix = launchers.prefix_of(words)  # `conda run -n NAME` does not give the job's `-n`
    return [i for i in indexes if i > entry] or [
        i for i in indexes if i >= prefix.length or i in prefix.slurm_words
    ]


def value_of(words: list[str], flag: str, launcher: bool = False) -> str | None:
    """Return the value of the last use of `flag`: "" if it has none, None if it is not given."""
    for index in find(words, flag, launcher)[-1:]:
        return (
            words[index + 1] if has_a_value_next(words, index) else words[index].partition("=")[2]
        )
    return None


def is_set(words: list[str], setting: Setting, value: Value, launcher: bool = False) -> bool:
    """Return whether these words give `setting` that value."""
    flag = str(setting.flag)
    if setting.style == "subcommand":
        return f"{flag}:{value}".replace("_", "-") in [word.replace("_", "-") for word in words]
    if setting.style != "switch" and value != setting.absent:
        return value_of(words, flag, launcher) == str(value)
    wanted: str | None = None
    if setting.style == "switch":
        wanted = flag if value else setting.opposite
    return bool(find(words, wanted, launcher)) if wanted else not find(words, flag, launcher)


def has_a_value_next(words: list[str], index: int) -> bool:
    return (
        "=" not in words[index]
        and index + 1 < len(words)
        and not words[index + 1].startswith(("--", "$@", "${@"))
    )


def unwanted(setting: Setting, value: Value) -> list[str]:
    """Return the flags that must be removed for `setting` to have `value`."""
    if setting.style == "switch":
        return [*filter(None, [setting.opposite if value else setting.flag]), *setting.drops]
    own = [str(setting.flag)] if value == setting.absent else []
    return own + setting.drops


def edit(words: list[str], setting: Setting, value: Value) -> WordEdit:
    """Return the changes to `words` that give `setting` the value."""
    found = WordEdit(after=_end(words, setting))
    for flag in unwanted(setting, value):
        for index in find(words, flag, setting.launcher):
            takes_value = setting.style != "switch" or flag in setting.drops
            count = 2 if takes_value and has_a_value_next(words, index) else 1
            found.replaced |= dict.fromkeys(range(index, index + count))
    if setting.style == "switch":
        wanted = setting.flag if value else setting.opposite
        found.added = [wanted] if wanted and not find(words, wanted, setting.launcher) else []
    elif value != setting.absent:
        _set_value(found, words, setting, value)
    found.added += setting.adds
    return found


def _set_value(found: WordEdit, words: list[str], setting: Setting, value: Value) -> None:
    assert setting.flag is not None
    if setting.style == "subcommand":
        stem = setting.flag.replace("_", "-") + ":"
        new = {
            i: f"{stem}{value}"
            for i, word in enumerate(words)
            if word.replace("_", "-").startswith(stem)
        }
        added = [f"{stem}{value}"]
    else:
        new = {}
        for index in find(words, setting.flag, setting.launcher):
            if has_a_value_next(words, index):
                new[index + 1] = str(value)
            else:  # `--flag=value`, or a boolean given bare, as Hugging Face allows
                new[index] = f"{words[index].partition('=')[0]}={value}"
        added = (
            [f"{setting.flag}={value}"] if setting.style == "equals" else [setting.flag, str(value)]
        )
    found.replaced |= new
    found.added = [] if new else added


def _end(words: list[str], setting: Setting) -> int:
    """Return the index of the word after which the setting's flag is added."""
    entry = shell.entry_index(words)
    if setting.launcher and entry:
        return entry - 2 if words[entry - 1] in ("-m", "--module") else entry - 1
    if setting.style == "equals" and not str(setting.flag).startswith("-"):
        # Hydra accepts its overrides only if they are adjacent.
        return max(
            (i for i, w in enumerate(words) if i > entry and "=" in w and w[0] != "-"),
            default=len(words) - 1,
        )
    # Flags after a tyro subcommand belong to the subcommand, so add before it.
    subcommands = (
        i
        for i, word in enumerate(words)
        if word.replace("_", "-").startswith("activation-checkpoint:")
    )
    return next(subcommands, len(words)) - 1


def applied(words: list[str], setting: Setting, value: Value) -> list[str]:
    """Return `words` with `setting` changed to `value`."""
    found = edit(words, setting, value)
    kept = [found.replaced.get(index, word) for index, word in enumerate(words)]
    return [
        word
        for word in (*kept[: found.after + 1], *found.added, *kept[found.after + 1 :])
        if word is not None
    ]
