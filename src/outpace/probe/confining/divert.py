"""Sends writes outside the workspace to a scratch tree, where later reads find them.

The sandbox is what protects the user's files. This lets a job carry on where the sandbox would
refuse it, for writes made through Python, `torch.save` and safetensors. It is used when the
preloaded library is missing.
"""

from __future__ import annotations

import builtins
import errno
import functools
import io
import os
import posixpath
import stat
import threading
from collections.abc import Callable
from typing import Any

from .. import imports, patching

_open = builtins.open
_stat = os.stat
_mkdir = os.mkdir
_listdir = os.listdir
_unlink = os.unlink
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT


def _exists(path: str) -> bool:
    return os.access(path, os.F_OK)


def _make_folders(path: str) -> None:
    if not _exists(path):
        _make_folders(posixpath.dirname(path))
        try:
            _mkdir(path)
        except FileExistsError:  # another rank was first
            return


def _copy(source: str, target: str) -> None:
    with _open(source, "rb") as reader, _open(target, "wb") as writer:
        while chunk := reader.read(1 << 20):
            writer.write(chunk)


class _Diverter:
    def __init__(self, writable: list[str], root: str) -> None:
        self._writable = tuple(folder.rstrip("/") + "/" for folder in writable)
        self._root = root
        self._resolving = threading.local()

    def shadow(self, path: Any, follow: bool = True) -> str | None:
        """Return where `path` lies in the scratch tree, or None if the job may use it as it is."""
        resolving = getattr(self._resolving, "now", False)
        if not isinstance(path, (str, bytes, os.PathLike)) or resolving:
            return None
        name = os.fsdecode(path)
        if not name:
            return None
        self._resolving.now = True  # realpath calls the wrapped lstat
        try:
            folder, base = (name, "") if follow else posixpath.split(name.rstrip("/"))
            real = posixpath.normpath(posixpath.join(posixpath.realpath(folder), base))
        finally:
            self._resolving.now = False
        return None if (real + "/").startswith(self._writable) else self._root + real

    def original(self, shadow: str) -> str:
        return shadow[len(self._root) :]

    def to_read(self, path: Any, follow: bool = True) -> Any:
        shadow = self.shadow(path, follow) if _exists(self._root) else None
        if shadow is None or not _exists(shadow):
            return path
        if stat.S_ISDIR(_stat(shadow).st_mode) and _exists(self.original(shadow)):
            return path
        return shadow

    def to_write(self, path: Any, keep: bool = False, follow: bool = True) -> Any:
        """Return the path to write to. With `keep`, a diverted file starts as a copy."""
        shadow = self.shadow(path, follow)
        if shadow is None:
            return path
        original = self.original(shadow)
        if _exists(posixpath.dirname(original)):
            _make_folders(posixpath.dirname(shadow))
        if _exists(original) and not _exists(shadow):
            mode = _stat(original).st_mode
            if stat.S_ISDIR(mode):
                _make_folders(shadow)
            elif not stat.S_ISREG(mode):
                return path  # a pipe or a device
            elif keep:
                _copy(original, shadow)
        return shadow

    def open(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "r" in mode and "+" not in mode:
            return _open(self.to_read(file), mode, *args, **kwargs)
        if kwargs.get("opener"):  # it will call os.open, with a path of its own
            return _open(file, mode, *args, **kwargs)
        return _open(self.to_write(file, keep="w" not in mode), mode, *args, **kwargs)

    def os_open(
        self, call: Callable[..., int], path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> int:
        if kwargs.get("dir_fd") is None:
            writes = flags & _WRITE_FLAGS
            path = (
                self.to_write(path, keep=not flags & os.O_TRUNC) if writes else self.to_read(path)
            )
        return call(path, flags, *args, **kwargs)

    def read(
        self, follow: bool, call: Callable[..., Any], path: Any = ".", *args: Any, **kwargs: Any
    ) -> Any:
        if kwargs.get("dir_fd") is None:
            path = self.to_read(path, follow)
        return call(path, *args, **kwargs)

    def change(self, call: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("dir_fd") is None:
            path = self.to_write(path, keep=True)
        return call(path, *args, **kwargs)

    def mkdir(self, call: Callable[..., None], path: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("dir_fd") is None and not os.access(path, os.F_OK):
            path = self.to_write(path, follow=False)
        call(path, *args, **kwargs)

    def remove(self, call: Callable[..., None], path: Any, **kwargs: Any) -> None:
        shadow = self.shadow(path, follow=False) if kwargs.get("dir_fd") is None else None
        if shadow is None:
            call(path, **kwargs)
        elif not posixpath.lexists(self.original(shadow)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        elif _exists(shadow) and not (_exists(self.original(shadow)) and posixpath.isdir(shadow)):
            call(shadow)  # the user's own file stays, and stays visible

    def move(self, call: Callable[..., None], src: Any, dst: Any, **kwargs: Any) -> None:
        if any(value is not None for value in kwargs.values()):
            return call(src, dst, **kwargs)
        source = self.to_write(src, keep=True, follow=False)
        target = self.to_write(dst, follow=False)
        try:
            call(source, target)
        except OSError as error:
            if (
                error.errno != errno.EXDEV
                or (source is src and target is dst)
                or posixpath.isdir(source)
            ):
                raise
            _copy(source, target)
            _unlink(source)

    def link(
        self, call: Callable[..., None], src: Any, dst: Any, *args: Any, **kwargs: Any
    ) -> None:
        if kwargs.get("dir_fd") is None:
            dst = self.to_write(dst, follow=False)
        call(src, dst, *args, **kwargs)

    def listdir(self, path: Any = ".") -> list[Any]:
        names = _listdir(self.to_read(path))
        shadow = self.shadow(path) if _exists(self._root) and not isinstance(path, bytes) else None
        if shadow is not None and _exists(shadow):
            names += sorted(set(_listdir(shadow)) - set(names))
        return names


def wrap_saver(to_write: Callable[[Any], Any], module: Any, name: str, argument: str) -> None:
    """Divert a saver that opens its file in native code: `save(thing, path)`."""

    @patching.wrap(module, name)
    def diverted(save: patching.Original, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 1:
            args = (args[0], to_write(args[1]), *args[2:])
        elif argument in kwargs:
            kwargs[argument] = to_write(kwargs[argument])
        return save(*args, **kwargs)


class _Builtin:
    """A stand-in for a built-in function.

    Like a built-in, it does not become a method when it is stored on a class, as pathlib does.
    """

    def __init__(self, module: str, original: Any, call: Callable[..., Any]) -> None:
        self._call = call
        functools.update_wrapper(self, original)
        self.__module__ = module  # where pickle finds it again

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return str(self.__dict__["__name__"])


def install(writable: list[str], root: str) -> None:
    diverter = _Diverter(writable, root)
    handlers: dict[str, Callable[..., Any]] = {
        "open": diverter.os_open,
        "mkdir": diverter.mkdir,
        "symlink": diverter.link,
        "lstat": functools.partial(diverter.read, False),
        "listdir": lambda _, *args, **kwargs: diverter.listdir(*args, **kwargs),
        **dict.fromkeys(("stat", "scandir", "listxattr"), functools.partial(diverter.read, True)),
        **dict.fromkeys(("chmod", "utime", "truncate"), diverter.change),
        **dict.fromkeys(("remove", "unlink", "rmdir"), diverter.remove),
        **dict.fromkeys(("rename", "replace"), diverter.move),
    }
    for name, handler in handlers.items():
        original = getattr(os, name, None)
        if original is not None:
            wrapper = _Builtin("os", original, functools.partial(handler, original))
            setattr(os, name, wrapper)
            # The wrapper is left out of `supports_dir_fd` on purpose: shutil then works by path,
            # which can be diverted.
            if original in os.supports_follow_symlinks:
                os.supports_follow_symlinks.add(wrapper)
    diverted_open = _Builtin("io", _open, diverter.open)
    builtins.open = diverted_open
    io.open = diverted_open
    imports.after(
        "torch.serialization", lambda module: wrap_saver(diverter.to_write, module, "save", "f")
    )
    imports.after(
        "safetensors",
        lambda module: wrap_saver(diverter.to_write, module, "serialize_file", "filename"),
    )
