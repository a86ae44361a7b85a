"""The static checks that a written patch must pass before it may run.

They stop mistakes and shortcuts cheaply, and the judge comes after. Each check lists what is
suspect in a file. A patch passes if it adds nothing to that list, so code that was there may stay.
"""

import re
import warnings
from collections import Counter
from collections.abc import Iterator

import libcst as cst

from outpace.job.patch import Texts, edits_between, lines_of
from outpace.patches import steps
from outpace.patches.replies import Refused
from outpace.patches.source import Source, dotted
from outpace.units import count

MOST_FILES = 8
MOST_LINES = 400
_CLOCKS = re.compile(
    r"time(\.(\w*time|perf_counter|monotonic|clock)\w*)?$|(timeit|datetime|os\.times)\b"
)
_MACHINERY = re.compile(
    r"sys\.(modules|meta_path|path_hooks|argv|_getframe|_current_frames|[gs]et(trace|profile)"
    r"|monitoring|exit)"
    r"|(inspect|ctypes|importlib(?!\.util\.find_spec)|builtins|traceback)\b"
    r"|gc\.get_|os\._exit|unittest\.mock"
    r"|.*(optimizer_step_(pre|post)_hook|_global_\w*hooks)"
)
_PROBE = re.compile(r"outpace|sitecustomize|PYTHONPATH|/proc/", re.IGNORECASE)
_DYNAMIC = {"exec", "eval", "__import__", "globals", "exit", "quit"}
_FLAGS = re.compile(r"torch\.(backends|.*\.config)\.")


def check(before: Texts, after: Texts, recipe_may_change: bool = False) -> None:
    """Raise Refused if the patch may not run. `before` holds just the files that may be changed."""
    edits = edits_between(before, after)
    names = sorted({edit.file for edit in edits})
    lines = sum(
        len(lines_of(e.text)) + len(lines_of(before[e.file][e.start : e.end])) for e in edits
    )
    if not edits:
        raise Refused("it changes nothing")
    if len(names) > MOST_FILES or lines > MOST_LINES:
        size = f"{count(lines, 'line')} in {count(len(names), 'file')}"
        raise Refused(f"it changes {size}, and the most is {MOST_LINES} in {MOST_FILES}")
    for name in names:
        _check_file(_parsed(name, before[name]), _parsed(name, after[name]), recipe_may_change)


def _parsed(name: str, text: str) -> Source:
    try:
        return Source(name, text.encode(errors="replace").decode())
    except ValueError as error:
        raise Refused(f"{name} is not valid Python: {error}") from None


def _check_file(old: Source, new: Source, recipe_may_change: bool) -> None:
    # The job's Python may be newer than this one, so the old text may not compile here either.
    if (problem := _compile_error(new)) and not _compile_error(old):
        raise Refused(f"{new.name} is not valid Python: {problem}")
    for suspects, why, may_be_removed in (
        (_probing, "it reaches for the probe or the interpreter", True),
        (_clocks, "it touches a clock", False),
        (_replaced_in_libraries, "it replaces part of a library", True),
        (steps.dependence, "it changes what depends on the step number", False),
    ):
        # A schedule is part of the recipe, and may read a clock or the step number.
        if recipe_may_change and suspects in (_clocks, steps.dependence):
            continue
        before = Counter(suspects(old))
        after = Counter(suspects(new))
        if changed := [*(after - before), *(() if may_be_removed else before - after)]:
            raise Refused(f"{why}: `{changed[0][:80]}` in {new.name}")


def _compile_error(source: Source) -> str | None:
    """Return the error that Python gives on compiling the file, if any.

    libcst accepts some text that Python does not, such as a repeated keyword.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(source.text.removeprefix("\ufeff"), source.name, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return str(error)[:160]
    return None


def _imported_uses(source: Source) -> Iterator[str]:
    for node in source.nodes:
        parent = source.parent(node)
        named = isinstance(node, cst.Name | cst.Attribute) and not isinstance(
            parent, cst.Attribute | cst.ImportAlias
        )
        if named and not isinstance(parent, cst.ImportFrom) and (meaning := source.meaning(node)):
            yield meaning


def _clocks(source: Source) -> Iterator[str]:
    yield from filter(_CLOCKS.match, _imported_uses(source))
    yield from (
        name.value
        for name in source.all(cst.Name)
        if name.value in ("enable_timing", "elapsed_time")
    )


def _probing(source: Source) -> Iterator[str]:
    yield from filter(_MACHINERY.match, _imported_uses(source))
    yield from (name for call in source.all(cst.Call) if (name := dotted(call.func)) in _DYNAMIC)
    for node in source.nodes:
        if isinstance(
            node, cst.Name | cst.SimpleString | cst.FormattedStringText
        ) and _PROBE.search(node.value):
            yield node.value


def _replaced_in_libraries(source: Source) -> Iterator[str]:
    targets: list[cst.CSTNode] = [node.target for node in source.all(cst.AssignTarget)]
    for call in source.all(cst.Call):
        if (
            dotted(call.func) in ("setattr", "delattr")
            and call.args
            and source.meaning(call.args[0].value)
        ):
            yield source.code(call)
    for target in targets:
        meaning = source.meaning(target) if isinstance(target, cst.Attribute) else ""
        if meaning and not _FLAGS.match(meaning):
            yield meaning
