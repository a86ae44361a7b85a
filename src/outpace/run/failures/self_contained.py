"""Tells from a job's source that it can never make an update, so that Outpace need not wait.

Only a script whose every import is known can be told apart from a job that starts slowly.
"""

import ast
import itertools
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from outpace.job.variant import Variant

_STARTS_PYTHON = re.compile(r"(.*/)?(python[\d.]*|uv|poetry|pixi)|run|-u")
_NEVER_TRAIN_TORCH = {
    *sys.stdlib_module_names - {"subprocess", "importlib", "runpy", "ctypes", "pty", "asyncio"},
    *("numpy", "scipy", "pandas", "pyarrow", "sklearn", "matplotlib", "PIL", "tqdm", "yaml"),
    *("jax", "flax", "optax", "tensorflow", "xgboost", "lightgbm", "torch", "torchvision"),
}
_RUNS_OTHER_CODE = re.compile(
    r"\.(system|popen|exec[lv]\w*|(posix_)?spawn[lvp]*|hub|distributed|run|runctx)"
    r"|exec|eval|__import__"
)
_UPDATES = {
    ".step",
    "step()",
    "outpace_update()",
    ".outpace_update",
    "._apply_optimizer_in_backward",
}
_MOST_FILES = 200


def never_updates(project: Path, variant: Variant) -> bool:
    """Return whether the command runs one script that, with its imports, steps no optimizer.

    Only torch's optimizers count.
    """
    try:
        found = _read(project, variant)
    except (OSError, SyntaxError, ValueError):
        return False
    if found is None:
        return False
    imported, names = found
    if any(map(_RUNS_OTHER_CODE.fullmatch, names)):
        return False
    by_hand = ".zero_grad" in names and ".optim" not in names
    return "torch" not in imported or not (by_hand or names & _UPDATES)


def _read(project: Path, variant: Variant) -> tuple[set[str], set[str]] | None:
    """Return the packages and names that the job uses, or None if some of its code is unknown."""
    entry = _entry(project, variant.command.words)
    if entry is None or variant.files:
        return None
    folder, code = entry
    pending = [code]
    imported: set[str] = set()
    names: set[str] = set()
    while pending:
        for node in ast.walk(ast.parse(pending.pop())):
            names.update(_names(node))
            for package in _packages(node) - imported:
                imported.add(package)
                files = _files(folder / package)
                if len(files) > _MOST_FILES or not (files or package in _NEVER_TRAIN_TORCH):
                    return None
                pending += [path.read_bytes() for path in files]
    return imported, names


def _entry(project: Path, words: Sequence[str]) -> tuple[Path, bytes] | None:
    """Return the folder that the script imports from, and its code."""
    rest = list(itertools.dropwhile(_STARTS_PYTHON.fullmatch, words))
    if len(rest) == len(words):
        return None
    first, second, *_ = [*rest, "", ""]
    if first == "-c":
        return project, second.encode()
    if first == "-m":
        # An installed module, such as torch's launcher or a profiler, may run any script.
        if not _files(project / second.partition(".")[0]):
            return None
        return project, f"import {second}".encode()
    if first.endswith(".py"):
        script = project / first
        return script.parent, script.read_bytes()
    return None


def _files(module: Path) -> list[Path]:
    if (module / "__init__.py").is_file():
        return list(module.rglob("*.py"))
    return list(filter(Path.is_file, [module.with_suffix(".py")]))


def _packages(node: ast.AST) -> set[str]:
    if isinstance(node, ast.Import):
        return {alias.name.partition(".")[0] for alias in node.names}
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        return {node.module.partition(".")[0]}
    return set()


def _names(node: ast.AST) -> list[str]:
    """Return the names that a node uses.

    An attribute or an imported name gets a leading dot. A string gets a trailing `()`, since it may
    name a method that is called through `getattr`.
    """
    if isinstance(node, ast.Attribute):
        return [f".{node.attr}"]
    if isinstance(node, ast.alias):
        return [f".{part}" for part in node.name.split(".")]
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return [f"{node.value}()"]
    return [node.id] if isinstance(node, ast.Name) else []
