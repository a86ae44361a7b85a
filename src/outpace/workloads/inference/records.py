"""Finds the data files among those that a job read, and writes some of their records."""

import csv
import itertools
import re
from pathlib import Path
from typing import Any

from outpace.probe.inference.picking import pick

_NOT_DATA = re.compile(
    r"(?i)^/(proc|sys|dev|etc|usr)/|-packages/|/huggingface/hub/|\.(py|pyc|json|ya?ml|toml|ini|cfg)$"
    r"|(vocab|merges|classes|synset|stop_?words|dict|config|token)[^/]*$"
)
_MOST_BYTES = 1 << 30


def _records(path: Path) -> list[str]:
    """Return the file's lines, or a table's rows, each exactly as it is written."""
    with path.open(encoding="latin-1", newline="") as file:
        lines = list(file)
    if path.suffix.lower() != ".csv":
        return lines
    reader = csv.reader(lines)
    ends = [0, *(reader.line_num for _ in reader)]
    return ["".join(lines[start:end]) for start, end in itertools.pairwise(ends)]


def data_files(opened: list[str]) -> tuple[list[str], int]:
    """Return the text files that have the most records, and that number.

    Files with equally many records are taken to belong together, line by line.
    """
    counts = {}
    for name in opened:
        path = Path(name)
        if _NOT_DATA.search(name) or not path.is_file() or path.stat().st_size > _MOST_BYTES:
            continue
        with path.open("rb") as file:
            is_text = b"\0" not in file.read(1 << 16)
        try:
            counts[name] = len(_records(path)) if is_text else 0
        except csv.Error:
            continue
    most = max(counts.values(), default=0)
    return [name for name, n in counts.items() if n == most], most


def write_slices(part: dict[str, Any], folder: Path) -> dict[str, str]:
    """Write the same records of each file, and return the new files' paths. `part` is a `Slice`.

    A table's first row, which may be a header, comes with them.
    """
    if not part["files"]:
        return {}
    contents = [_records(Path(name)) for name in part["files"]]
    header = int(any(name.lower().endswith((".csv", ".tsv")) for name in part["files"]))
    lengths = [list(map(len, own[header:])) for own in contents]
    picked = pick(lengths, part["records"], part["how"], part["block"])
    rows = [*range(header), *(header + row for row in picked)]
    replaced = {}
    for number, (name, own) in enumerate(zip(part["files"], contents, strict=True)):
        target = folder / f"outpace-slice-{number}{Path(name).suffix}"
        target.write_bytes("".join(own[row] for row in rows).encode("latin-1"))
        replaced[name] = str(target)
    return replaced
