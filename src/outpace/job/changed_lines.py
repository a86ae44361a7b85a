"""Finds the lines of a patch of which at least one must run, if the patch is to have any effect."""

import ast
import difflib
import re
from collections.abc import Iterator, Sequence

from outpace.job.patch import Patch, Texts, lines_of, patched

Lines = dict[str, list[int]]
"""Line numbers, by file."""

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPILES = re.compile(r"\btorch\.compile\b|\.compile\(\s*(\)|\w+=)")
# What these compile is read as source, and never run by Python.
_READS_SOURCE = re.compile(r"\bjit\b|\bnjit\b|\bnumba\b")


def of(originals: Texts, patches: Sequence[Patch], patch: Patch) -> Lines:
    """Return them as numbered with all of `patches` in place. Empty where running cannot be seen."""
    found: Lines = {}
    scripted = any(re.search(r"jit\.script\(", text) for text in originals.values())
    for name, text, statements in _changes(originals, patches, patch):
        in_functions = [function for function in ast.walk(_parse(text)) if isinstance(function, ast.FunctionDef)]
        for function in in_functions:
            # On an accelerator, autograd calls `backward` on a thread that takes no trace function.
            decorators = " ".join(map(ast.unparse, function.decorator_list))
            unseen = scripted or function.name == "backward" or _READS_SOURCE.search(decorators)
            if unseen and any(s.lineno in _whole(function) for s in statements):
                return {}
        if lines := sorted({line for statement in statements for line in _own_lines(statement)}):
            found[name] = lines
    return found


def only_compiles(originals: Texts, patches: Sequence[Patch], patch: Patch) -> bool:
    """Return whether all that the patch does is to ask torch.compile for something."""
    before = patched(originals, [other for other in patches if other is not patch])
    after = patched(originals, patches)
    changed = [
        line
        for name in patch.files
        for line in set(lines_of(after[name])) - set(lines_of(before[name]))
        if not re.match(r"\s*($|#|import |from \S+ import |for .*:\s*$)", line)
    ]
    return bool(changed) and all(map(_COMPILES.search, changed))


def _changes(originals: Texts, patches: Sequence[Patch], patch: Patch) -> Iterator[tuple[str, str, list[ast.stmt]]]:
    before = patched(originals, [other for other in patches if other is not patch])
    after = patched(originals, patches)
    for name in patch.files:
        statements = [node for node in ast.walk(_parse(after[name])) if isinstance(node, ast.stmt)]
        old, new = lines_of(before[name]), lines_of(after[name])
        found: list[ast.stmt] = []
        for tag, start, end, first, last in difflib.SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
            if tag == "equal":
                continue
            written = [s for s in statements if set(_own_lines(s)) & set(range(first + 1, last + 1))]
            found += [acting for s in written for acting in _acting(s, before[name])]
            if not written and any(line.strip()[:1] not in ("", "#") for line in old[start:end]):
                found += _around(statements, first)
        yield name, after[name], found


def _parse(text: str) -> ast.AST:
    try:
        return ast.parse(text.encode("utf-8", "surrogateescape"))
    except (SyntaxError, ValueError):  # the job's Python may be newer than ours
        return ast.Module([], [])


def _acting(statement: ast.stmt, before: str) -> list[ast.stmt]:
    """An import, or a new name, acts only through the lines that use it. A function's header acts when it is called."""
    if isinstance(statement, _DEFINITIONS):
        return [s for s in ast.walk(statement) if isinstance(s, ast.stmt) and not isinstance(s, _DEFINITIONS)]
    if isinstance(statement, ast.Import | ast.ImportFrom):
        names = [(alias.asname or alias.name).partition(".")[0] for alias in statement.names]
    elif isinstance(statement, ast.Assign) and statement.col_offset == 0:
        names = [target.id for target in statement.targets if isinstance(target, ast.Name)]
    else:
        names = []
    # Binding a name that the file had already changes what its other lines do.
    is_new = [not re.search(rf"(?<![\w.]){re.escape(name)}\b", before) for name in names]
    return [] if any(is_new) or names == ["torch"] else [statement]


def _around(statements: list[ast.stmt], line: int) -> list[ast.stmt]:
    """Return the statements on both sides of something that was removed after `line`."""
    earlier = max((s for s in statements if s.lineno <= line), key=lambda s: s.lineno, default=None)
    later = min((s for s in statements if s.lineno > line), key=lambda s: s.lineno, default=None)
    found = [s for s in (earlier, later) if s]
    holder = [s for s in statements if isinstance(s, _DEFINITIONS) and earlier and earlier.lineno in _whole(s)]
    return [s for s in found if not isinstance(s, _DEFINITIONS)] or found + holder


def _whole(statement: ast.stmt) -> range:
    first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
    return range(first, (statement.end_lineno or first) + 1)


def _own_lines(statement: ast.stmt) -> range:
    """Return its lines, without those of the statements inside it."""
    inner = [_whole(s).start for s in ast.walk(statement) if isinstance(s, ast.stmt) and s is not statement]
    whole = _whole(statement)
    return range(whole.start, max(min(inner, default=whole.stop), statement.lineno + 1))
