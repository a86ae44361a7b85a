"""Isolation by Landlock: a copy of the sources, and a kernel rule against writing anywhere else.

The numbers are those of the kernel's `linux/landlock.h`, and the same on every architecture.
"""

import ctypes
import functools
import os
import struct
import sys
from dataclasses import replace
from pathlib import Path

from outpace.run import copy
from outpace.run.sandbox import Request, Sandbox

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _RULE_PATH_BENEATH = 1
_SET_NO_NEW_PRIVILEGES = 38
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF << 4, 1 << 13, 1 << 14


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def _call(number: int, *arguments: int | bytes) -> int:
    values = [value if isinstance(value, bytes) else ctypes.c_long(value) for value in arguments]
    return int(_libc().syscall(ctypes.c_long(number), *values))


def _version() -> int:
    return _call(_CREATE_RULESET, 0, 0, _ASK_VERSION) if sys.platform == "linux" else 0


def works(request: Request) -> bool:
    return _version() > 0


def prepare(request: Request) -> Sandbox:
    sandbox = copy.prepare(request)
    version = _version()
    rights = _WRITE_FILE | _REMOVE_AND_MAKE | _REFER * (version >= 2) | _TRUNCATE * (version >= 3)
    folders = [*sandbox.writable, Path("/dev"), Path("/proc")]
    return replace(sandbox, confine=functools.partial(_confine, rights, folders))


def _confine(rights: int, folders: list[Path]) -> None:
    ruleset = _checked(_call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0))
    for folder in folders:
        rule = struct.pack("=Qi", rights, os.open(folder, os.O_PATH))
        _checked(_call(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0))
    _checked(_libc().prctl(_SET_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _checked(_call(_RESTRICT_SELF, ruleset, 0))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), "Landlock refused the rule")
    return result
