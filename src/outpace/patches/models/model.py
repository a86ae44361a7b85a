"""The model that the user named, within its budgets of tokens, money and time."""

import math
import random
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from outpace import clock
from outpace.errors import OutpaceError
from outpace.job.command import Command
from outpace.job.patch import Texts
from outpace.journal.records import ModelOptions, Usage
from outpace.patches.models.agent import Agent
from outpace.patches.models.backend import Answer, Backend, Failure
from outpace.patches.replies import without_thinking
from outpace.redaction import redact
from outpace.run.hiding import Blinkers, blinkers

_ATTEMPTS, _FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 5, 1.0, 60.0
_CHARACTERS_A_TOKEN = 3
_SHORTEST_ANSWER_TOKENS = 256


class NoAnswer(Exception):
    """Why the model gave none."""


class TooLong(NoAnswer):
    pass


class Model:
    def __init__(self, options: ModelOptions, deadline: float = math.inf) -> None:
        self._options, self.deadline = options, deadline
        self._backend = _backend(options)
        self._reply_tokens = options.reply_tokens
        self._usage, self._booking = Usage(), threading.Lock()
        self.is_kept_from_hidden_files = True
        self._store: Callable[[Usage], None] = lambda usage: None

    def book_to(self, earlier: Usage | None, store: Callable[[Usage], None]) -> None:
        self._usage, self._store = self._usage.plus(earlier or Usage()), store
        store(self._usage)

    def hide(self, paths: list[Path], isolation: str) -> None:
        """Behind an API it sees only its prompts. A coding agent runs on this machine."""
        if isinstance(self._backend, Agent):
            found = blinkers(isolation, paths)
            self._backend.blinkers, self.is_kept_from_hidden_files = found or Blinkers(), found is not None

    @property
    def edits_files(self) -> bool:
        return self._backend.edits_files

    def require_access(self) -> None:
        """A busy or confused server has accepted the key, which is all that this asks."""
        name, step = self._options.name, "Check --model, --model-url and the key in the environment. Nothing was run."
        try:
            answer = self._attempt("Answer with the one word OK.", {}, 16, attempts=2)
        except Failure as failure:
            if failure.kind not in ("passing", "slow"):
                raise OutpaceError(
                    redact(f"The model {name} cannot be used: {str(failure).rstrip('.')}."), step
                ) from None
            return
        if self._options.most_dollars is not None and answer.dollars is None:
            raise OutpaceError(f"The price of {name} is not known, so --model-cost cannot hold.", "Use --model-tokens.")

    def ask(
        self, prompt: str, files: Texts | None = None, most_tokens: int | None = None, spare_tokens: int = 0
    ) -> Answer:
        """Raises NoAnswer. A request that could overrun a budget is not made."""
        options, usage, asked = self._options, self._usage, len(prompt) // _CHARACTERS_A_TOKEN
        room = options.most_tokens - usage.tokens - asked
        if options.most_dollars is not None and usage.dollars:
            # An answer's tokens cost more than the mean so far, so this can be overrun by part of one answer.
            room = min(room, int((options.most_dollars - usage.dollars) * usage.tokens / usage.dollars) - asked)
        room -= spare_tokens
        if room < _SHORTEST_ANSWER_TOKENS:
            raise NoAnswer("its budget of tokens or money is spent")
        try:
            return self._attempt(prompt, files or {}, min(room, most_tokens or room, self._reply_tokens), _ATTEMPTS)
        except Failure as failure:
            raise (TooLong if failure.kind == "too_long" else NoAnswer)(redact(str(failure))) from None

    def _attempt(self, prompt: str, files: Texts, most_tokens: int, attempts: int) -> Answer:
        started = clock.now()
        for attempt in range(1, attempts + 1):
            seconds = min(self._options.timeout_seconds, self.deadline - clock.now())
            if seconds <= 0:
                break
            try:
                return self._booked(prompt, self._backend.ask(prompt, files, most_tokens, seconds))
            except Failure as failure:
                if failure.kind == "slow" and self._options.url:  # a small model may write until it is stopped
                    most_tokens = self._reply_tokens = max(most_tokens // 4, min(most_tokens, _SHORTEST_ANSWER_TOKENS))
                wait = max(failure.wait_seconds, _FIRST_WAIT_SECONDS * 2 ** (attempt - 1) * random.uniform(0.7, 1))
                hopeless = failure.kind in ("lasting", "too_long") or wait > _LONGEST_WAIT_SECONDS
                hopeless |= attempt > 1 and clock.now() - started > _LONGEST_WAIT_SECONDS + seconds
                if hopeless or attempt == attempts or clock.now() + wait > self.deadline:
                    raise
                time.sleep(wait)
        raise Failure("passing", "the time ran out")

    def _booked(self, prompt: str, answer: Answer) -> Answer:
        tokens = answer.tokens or (len(prompt) + len(answer.text)) // _CHARACTERS_A_TOKEN
        with self._booking:
            self._usage = self._usage.plus(Usage(requests=1, tokens=tokens, dollars=answer.dollars))
            self._store(self._usage)
        return replace(answer, text=without_thinking(answer.text))


def _backend(options: ModelOptions) -> Backend:
    if options.name.startswith("command:"):
        return Agent(options.name.removeprefix("command:"))
    try:
        from outpace.patches.models.api import Api
    except ImportError:
        raise OutpaceError(
            "--model needs pydantic-ai.", "Install Outpace with its `models` extra: '.[models]'."
        ) from None
    return Api(options.name, options.url and Command(words=(options.url,)).with_secrets().words[0])
