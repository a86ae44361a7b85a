"""Batches the model calls of a loop, without changing the loop's body."""

import contextlib
import inspect
import io
import itertools
from typing import Any

import torch


def batch_ahead(items: Any, calls_for: Any, model: Any, method: str, run_together: Any) -> Any:
    """Yield the items, while the model answers the loop's calls from batches that run ahead.

    `calls_for(item)` yields a function for each call that the loop's body will make. Each is run
    only as far as the model. A call whose arguments were not foreseen runs as usual.
    """
    run = getattr(model, method)
    own = vars(model).get(method)
    names = list(inspect.signature(getattr(type(model), method)).parameters)[1:]
    errors: list[Exception] = []

    def until_an_error(source: Any) -> Any:
        try:
            yield from itertools.chain(source)  # a `break` must not close the source
        except Exception as error:  # the loop gets it in its turn
            errors.append(error)

    items, ahead = itertools.tee(until_an_error(items))
    ready: list[Any] = []
    window = 32 if method == "generate" else 8
    is_looking_ahead = False

    class Reached(BaseException):
        """Carries a call's arguments out of the code that made it."""

    def upcoming_calls() -> Any:
        for item in ahead:
            with contextlib.suppress(Exception):  # the loop itself will raise it, in its turn
                for call in calls_for(item):
                    try:
                        call()
                    except Reached as reached:
                        yield reached.args[0]

    def is_same(ours: Any, theirs: Any) -> bool:
        if torch.is_tensor(ours) and torch.is_tensor(theirs):
            return bool(ours.dtype == theirs.dtype and torch.equal(ours, theirs))
        return type(ours) in (bool, int, float, str, type(None)) and repr(ours) == repr(theirs)

    def size_of(thing: Any) -> int:
        if isinstance(thing, (dict, list, tuple)):
            return sum(map(size_of, thing.values() if isinstance(thing, dict) else thing))
        return int(thing.numel() * thing.element_size()) if torch.is_tensor(thing) else 0

    def answer(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_looking_ahead, window
        call = {**dict(zip(names, args)), **kwargs}
        if is_looking_ahead:
            raise Reached({n: v.clone() if torch.is_tensor(v) else v for n, v in call.items()})
        if not ready:
            is_looking_ahead = True
            with contextlib.redirect_stdout(io.StringIO()):
                calls = list(itertools.islice(upcoming, window))
            is_looking_ahead = False
            try:
                with torch.no_grad():
                    ready.extend(zip(calls, run_together(model, run, calls)))
            except Exception:  # each runs alone, so that only the call at fault fails
                ready.extend((each, None) for each in calls)
            # Hold about 256 MiB of inputs and results.
            window = max(2, min(4 * window + 24, 256, len(ready) * 2**28 // (size_of(ready) + 1)))
        for place, (foreseen, result) in enumerate(ready):
            if foreseen.keys() == call.keys() and all(is_same(call[n], foreseen[n]) for n in call):
                del ready[: place + 1]
                return run(*args, **kwargs) if result is None else result
        return run(*args, **kwargs)

    upcoming = upcoming_calls()
    setattr(model, method, answer)
    try:
        yield from items
        if errors:
            raise errors[0]
    finally:
        delattr(model, method) if own is None else setattr(model, method, own)
