"""Has a model distil patterns from a checkout of good code."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from outpace.errors import OutpaceError
from outpace.patches import patterns, replies
from outpace.patches.models.model import Model, NoAnswer
from outpace.patches.patterns import Pattern
from outpace.workloads.context import Progress

_MOST_FILES_READ = 5000
_MOST_BYTES = 200_000
_SPEED_WORDS = re.compile(
    r"compile|fused|flash|scaled_dot|flex_att|no_sync|non_blocking|pin_mem|prefetch|_foreach_"
    r"|triton|checkpoint\(|async_op|overlap|faster|speed[ -]?up|efficien|chunk",
    re.IGNORECASE,
)


def learn(
    checkout: Path, model: Model, most_files: int, progress: Progress
) -> tuple[list[Pattern], str | None]:
    """Store the patterns that the model finds in the files that say most about speed.

    Return those patterns, and why the model stopped early, if it did.
    """
    texts = dict(itertools.islice(_sources(checkout), _MOST_FILES_READ))
    mentions = {
        name: len(set(_SPEED_WORDS.findall(text.lower())))
        for name, text in texts.items()
        if "torch" in text
    }
    if not any(mentions.values()):
        raise OutpaceError(
            f"{checkout} holds no PyTorch code that speaks of speed.", "Name a checkout's folder."
        )
    model.require_access()
    learnt: list[Pattern] = []
    names = [name for name in mentions if mentions[name]]
    names.sort(key=lambda name: -mentions[name])
    for name in names[:most_files]:
        progress.doing(f"reading {name}")
        try:
            origin = f"{checkout.resolve().name}/{name}"
            found = list(patterns.distil(model, replies.shown(texts[name]), origin, False))
        except NoAnswer as silence:
            return learnt, str(silence)
        for pattern in found:
            patterns.store(pattern)
            learnt.append(pattern)
    return learnt, None


def _sources(checkout: Path) -> Iterator[tuple[str, str]]:
    """Yield the path and the text of each Python file, outside tests and installed packages.

    Links are not followed, so nothing outside the checkout is sent to the model.
    """
    for folder, folders, names in os.walk(checkout):
        folders[:] = sorted(
            f for f in folders if not re.match(r"\.|tests?$|site-packages$|node_modules$", f)
        )
        for path in (Path(folder, name) for name in sorted(names) if name.endswith(".py")):
            if not path.is_symlink() and path.is_file() and os.access(path, os.R_OK):
                with path.open(encoding="utf-8", errors="replace") as file:
                    yield path.relative_to(checkout).as_posix(), file.read(_MOST_BYTES)
