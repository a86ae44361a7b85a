"""Replaces a function of torch or a framework with a wrapper of the same name and signature."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

Original = Callable[..., Any]


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that routes `owner.name(...)` through `handler(original, ...)`.

    The decorator returns the wrapper that it installed.
    """

    def install(handler: Callable[..., Any]) -> Any:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return handler(original, *args, **kwargs)

        setattr(owner, name, wrapper)
        return wrapper

    return install


def wrap_unless_compiling(owner: Any, name: str, handler: Callable[..., Any]) -> Any:
    """Route `owner.name(...)` through `handler(original, ...)`, and return the wrapper.

    Use it in place of `wrap` for a function that `torch.compile` may trace: the compiler then sees
    only the original.
    """
    torch = sys.modules["torch"]
    original = getattr(owner, name)

    # The test is in the wrapper itself, so that the compiler never traces the handler.
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        return handler(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    return wrapper


def after(owner: Any, name: str, see: Callable[..., None]) -> None:
    """Call `see` with the same arguments after each call of `owner.name` has returned."""

    @wrap(owner, name)
    def calling(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        see(*args, **kwargs)
        return result
