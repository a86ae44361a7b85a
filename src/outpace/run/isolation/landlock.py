"""Isolation by Landlock: a copy of the sources, and a kernel rule against writing anywhere else.

The numbers are those of the kernel's `linux/landlock.h`, and the same on every architecture.
"""

import contextlib
import ctypes
import functools
import os
import struct
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from outpace.run.isolation import copy, seccomp
from outpace.run.isolation.sandbox import Sandbox, SandboxRequest

_CREATE_RULESET = 444
_ADD_RULE = 445
_RESTRICT_SELF = 446
_ASK_VERSION = 1
_RULE_PATH_BENEATH = 1
_SET_NO_NEW_PRIVILEGES = 38
_SET_SECCOMP = 22
_FILTER = 2
_CAPABILITIES_VERSION = 0x20080522
_READ_FILE = 1 << 2
_SOCKETS_AND_SIGNALS = 0b11
_WRITE_FILE = 1 << 1
_REMOVE_AND_MAKE = 0x1FF << 4
_REFER = 1 << 13
_TRUNCATE = 1 << 14


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _call(number: int, *arguments: int | bytes) -> int:
    values = [value if isinstance(value, bytes) else ctypes.c_long(value) for value in arguments]
    return int(_libc().syscall(ctypes.c_long(number), *values))


def _version() -> int:
    return _call(_CREATE_RULESET, 0, 0, _ASK_VERSION) if sys.platform == "linux" else 0


def works(request: SandboxRequest) -> bool:
    return _version() > 0 and (request.seal is None or seccomp.no_network() is not None)


def prepare(request: SandboxRequest) -> Sandbox:
    sandbox = copy.prepare(request)
    version = _version()
    rights = _WRITE_FILE | _REMOVE_AND_MAKE
    if version >= 2:
        rights |= _REFER
    if version >= 3:
        rights |= _TRUNCATE
    rules = dict.fromkeys([*sandbox.writable, Path("/dev"), Path("/proc")], rights)
    if request.seal is None:
        return replace(
            sandbox, confine=functools.partial(_confine, struct.pack("=Q", rights), rules)
        )
    disks = [
        node for node in Path("/dev").iterdir() if node.is_block_device() and not node.is_symlink()
    ]
    del rules[Path("/dev")]
    rules |= {
        node: rights if node.is_dir() else _WRITE_FILE for node in _all_but(disks, Path("/dev"))
    }
    hidden = [
        *request.seal.hidden,
        *disks,
        *(request.project / name for name in request.files if name == ".env"),
    ]
    for path in (*_all_but(hidden, Path("/")), *request.seal.shown, *sandbox.writable):
        rules[path] = rules.get(path, 0) | _READ_FILE
    scopes = _SOCKETS_AND_SIGNALS if version >= 6 else 0
    handled = struct.pack("=QQQ", rights | _READ_FILE, 0, scopes)
    return replace(
        sandbox, confine=functools.partial(_seal, handled, rules, seccomp.no_network() or b"")
    )


def hide(hidden: list[Path]) -> None:
    """Forbid this process to read the `hidden` paths, and restrict nothing else."""
    # Landlock forbids moving a file between folders unless that is explicitly allowed.
    refer = _REFER if _version() >= 2 else 0
    rules = dict.fromkeys(_all_but(hidden, Path("/")), _READ_FILE) | {Path("/"): refer}
    _confine(struct.pack("=Q", _READ_FILE | refer), rules)


def _all_but(hidden: list[Path], folder: Path) -> Iterator[Path]:
    """Yield paths that together cover everything in `folder` except the `hidden` ones.

    Landlock can only allow, so a path is hidden by allowing its siblings and those of its
    ancestors.
    """
    try:
        entries = [Path(entry.path) for entry in os.scandir(folder) if not entry.is_symlink()]
    except OSError:
        entries = list(
            {
                folder / path.relative_to(folder).parts[0]
                for path in hidden
                if folder in path.parents
            }
        )
    ancestors = {parent for path in hidden for parent in path.parents}
    for entry in entries:
        if entry not in hidden:
            yield from _all_but(hidden, entry) if entry in ancestors else [entry]


def _confine(handled: bytes, rules: dict[Path, int]) -> None:
    ruleset = _checked(_call(_CREATE_RULESET, handled, len(handled), 0))
    for path, rights in rules.items():
        with contextlib.suppress(OSError):  # what cannot be allowed stays forbidden
            handle = os.open(path, os.O_PATH | os.O_NOFOLLOW)
            _call(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, handle), 0)
            os.close(handle)
    _checked(_libc().prctl(_SET_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _checked(_call(_RESTRICT_SELF, ruleset, 0))


def _seal(handled: bytes, rules: dict[Path, int], program: bytes) -> None:
    _confine(handled, rules)
    # Drop all capabilities: with root's, the process could read the harness's environment.
    _checked(_libc().capset(struct.pack("=Ii", _CAPABILITIES_VERSION, 0), bytes(24)))
    instructions = ctypes.create_string_buffer(program)
    description = struct.pack("@HP", len(program) // 8, ctypes.addressof(instructions))
    _checked(
        _libc().prctl(
            _SET_SECCOMP, ctypes.c_ulong(_FILTER), description, ctypes.c_ulong(0), ctypes.c_ulong(0)
        )
    )


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), "Landlock refused the rule")
    return result
