"""Which of the project's files the job really imported."""

from __future__ import annotations

import os
import sys


def describe(project: str, copy: str | None) -> dict[str, list[str]]:
    roots = tuple(root + os.sep for root in (project, copy) if root)
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
    paths = {name: os.path.abspath(file) for name, file in files.items() if isinstance(file, str)}
    installed = [name for name, path in paths.items() if "-packages" + os.sep in path]
    own = {path for path in paths.values() if path.startswith(roots) and "-packages" + os.sep not in path}
    # After a plain `pip install .`, the job imports a copy that no change to the project reaches.
    folders = [os.path.join(base, name) for name in installed if "." not in name for base in ("", "src")]
    return {
        "sources": sorted(filter(os.path.isfile, own)),
        "installed_elsewhere": [f for f in folders if os.path.isfile(os.path.join(project, f, "__init__.py"))],
    }
