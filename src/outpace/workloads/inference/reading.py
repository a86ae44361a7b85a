"""Prints what binary files hold: each array's shape and fingerprints, and the rest as text.

It runs as a script in the job's interpreter, which has the libraries that wrote the files, and may
be as old as Python 3.9. It imports nothing of Outpace.
"""

from __future__ import annotations

import base64
import functools
import hashlib
import importlib
import json
import pickle
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

_PROJECTIONS = 8
_WIDTH = 1021
_MOST_PARTS = 4096
_DEEPEST = 16
_FEW_ITEMS = 16


def _load(path: str) -> Any:
    library = importlib.import_module
    ending = path.rpartition(".")[2].lower()
    if ending in ("npy", "npz"):
        return np.load(path, allow_pickle=True)
    if ending == "safetensors":
        return library("safetensors.torch").load_file(path)
    if ending in ("parquet", "feather"):
        return getattr(library("pandas"), f"read_{ending}")(path)
    if ending in ("h5", "hdf5"):
        return library("h5py").File(path)
    if ending in ("png", "jpg", "jpeg", "bmp", "tif", "tiff", "webp"):
        return np.asarray(library("PIL.Image").open(path), dtype=np.float16)
    if ending in ("pkl", "pickle"):
        with open(path, "rb") as file:
            return pickle.load(file)
    return library("torch").load(path, map_location="cpu", weights_only=False)


@functools.cache
def _patterns() -> tuple[Any, Any]:
    generator = np.random.RandomState(0)
    mixing = generator.standard_normal((_WIDTH, _PROJECTIONS)) / _PROJECTIONS**0.5
    return mixing, generator.randint(2, size=4093) * 2.0 - 1


def _fingerprints(array: Any) -> str:
    """Return the norm and projections of each row, or of each block of rows."""
    mixing, signs = _patterns()
    found = []
    for block in np.array_split(array, min(len(array), _MOST_PARTS)):
        values = np.nan_to_num(block.astype(np.float64).ravel(), nan=1e9, posinf=0, neginf=0)
        values[np.abs(values) > 1e30] = 0
        rows = np.pad(values, (0, -len(values) % _WIDTH)).reshape(-1, _WIDTH)
        found.append([np.linalg.norm(values), *(np.resize(signs, len(rows)) @ rows @ mixing)])
    return base64.b64encode(np.array(found, dtype="<f8").tobytes()).decode()


def _walk(
    thing: Any,
    name: str,
    arrays: dict[str, Any],
    lines: list[str],
    depth: int = 0,
    is_a_row: bool = False,
) -> None:
    """`is_a_row` says that the thing is in one of many items, such as a vector for each text."""
    dtype = ""
    if hasattr(thing, "state_dict"):
        thing = thing.state_dict()
    elif hasattr(thing, "detach"):
        dtype = str(thing.dtype).replace("torch.", "")
        thing = (thing.float() if dtype == "bfloat16" else thing).detach().cpu().numpy()
    elif hasattr(thing, "iloc"):
        thing = {"index": list(thing.index), **(dict(thing) if thing.ndim == 2 else {"": thing})}
        thing = {key: np.asarray(column) for key, column in thing.items()}
    elif hasattr(thing, "__array__") and not isinstance(thing, (Mapping, np.generic)):
        thing = np.asarray(thing)
    if isinstance(thing, np.ndarray) and thing.dtype.kind in "fiub":
        arrays[name] = {"shape": list(thing.shape), "dtype": dtype or thing.dtype.name}
        if thing.dtype.kind == "f" and thing.size:
            arrays[name]["values"] = _fingerprints(
                thing[None] if is_a_row else np.atleast_1d(thing)
            )
        else:
            arrays[name]["digest"] = hashlib.sha256(thing.tobytes()).hexdigest()
        return
    if isinstance(thing, np.ndarray):
        thing = thing.tolist()
    if depth < _DEEPEST and isinstance(thing, (Mapping, list, tuple)):
        for key, part in thing.items() if isinstance(thing, Mapping) else enumerate(thing):
            _walk(
                part,
                f"{name}[{key!r}]",
                arrays,
                lines,
                depth + 1,
                is_a_row or len(thing) > _FEW_ITEMS,
            )
    elif " object at 0x" in repr(thing) and depth < _DEEPEST:
        _walk(vars(thing), name, arrays, lines, depth + 1, is_a_row)
    else:
        lines.append(f"{name} = {thing}")


def main() -> None:
    found = {}
    for path in json.load(sys.stdin):
        arrays: dict[str, Any] = {}
        lines: list[str] = []
        try:
            _walk(_load(path), "", arrays, lines)
        except Exception:  # any library may refuse a file, which is then compared by its bytes
            continue
        found[path] = {"arrays": arrays, "text": "\n".join(lines)}
    print("\n" + json.dumps(found))


if __name__ == "__main__":
    main()
