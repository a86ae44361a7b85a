"""A seccomp filter that refuses internet sockets, for a process without a network namespace."""

import errno
import platform
import socket
import struct

# The kernel's AUDIT_ARCH value, and the number of socket(2).
_MACHINES = {"x86_64": (0xC000003E, 41), "aarch64": (0xC00000B7, 198)}
_IO_URING_SETUP = 425
_OTHER_ABI = 0x40000000
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_AT_LEAST = 0x35
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_REFUSE = 0x00050000 | errno.EACCES


def no_network() -> bytes | None:
    """Return the filter's BPF program, or None on an unknown processor.

    Each instruction is: code, jump if true, jump if false, operand.
    """
    if platform.machine() not in _MACHINES:
        return None
    architecture, socket_call = _MACHINES[platform.machine()]
    program = [
        (_LOAD, 0, 0, 4),
        (_IF_EQUAL, 0, 8, architecture),
        (_LOAD, 0, 0, 0),
        (_IF_AT_LEAST, 6, 0, _OTHER_ABI),
        (_IF_EQUAL, 5, 0, _IO_URING_SETUP),  # a ring can open sockets too
        (_IF_EQUAL, 0, 3, socket_call),
        (_LOAD, 0, 0, 16),
        (_IF_EQUAL, 2, 0, socket.AF_INET),
        (_IF_EQUAL, 1, 0, socket.AF_INET6),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _REFUSE),
    ]
    return b"".join(struct.pack("=HBBI", *instruction) for instruction in program)
