"""Reads the files that a job wrote in its sandbox."""

import hashlib
import json
import re
import subprocess
from pathlib import Path
from typing import Any

from outpace.text import decoded

_MOST_TEXT_BYTES = 32 << 20
_NO_RESULT = re.compile(
    r"(^|/)(__pycache__|\.cache|\.git|\.outpace|\.locks|\.config|wandb|mlruns)/"
    r"|(^|/)(models|datasets)--|\.(pyc|lock)$|tfevents|training_args\.bin$"
)


def read(changed: dict[str, str], python: str, known: list[str]) -> dict[str, Any]:
    """Return the fields of a `File` for each changed file that may be a result.

    A file whose digest is `known` is not read any further.
    """
    found = {}
    binary = {}
    for name, path in sorted((name, Path(path)) for name, path in changed.items()):
        if _NO_RESULT.search(name):
            continue
        with path.open("rb") as file:
            start = file.read(_MOST_TEXT_BYTES)
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        found[name] = described = dict[str, Any](digest=digest)
        if digest in known:
            continue
        is_truncated = len(start) == _MOST_TEXT_BYTES
        try:
            text = decoded(start.rpartition(b"\n")[0] if is_truncated else start)
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            binary[str(path)] = described
        else:
            described |= {"text": text, "is_truncated": is_truncated}
    for path_text, contents in _read_binary(python, list(binary)).items():
        binary[path_text] |= contents
    return found


def _read_binary(python: str, paths: list[str]) -> dict[str, Any]:
    if not paths:
        return {}
    # With -c the job's folder is on the path, as the classes in a pickle may need.
    code = Path(__file__).with_name("reading.py").read_text(encoding="utf-8")
    done = subprocess.run(
        [python, "-c", code], input=json.dumps(paths), capture_output=True, text=True
    )
    return {} if done.returncode else dict(json.loads(done.stdout.splitlines()[-1]))
