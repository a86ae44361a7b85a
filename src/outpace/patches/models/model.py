"""The model that the user named, within its budgets of tokens, money and time."""

import math
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import tenacity

from outpace import clock
from outpace.debug_log import log
from outpace.errors import OutpaceError
from outpace.job.command import Command
from outpace.job.patch import Texts
from outpace.journal.records import ModelOptions, Usage
from outpace.patches.models.agent import Agent
from outpace.patches.models.backend import Backend, Failure, ModelAnswer
from outpace.patches.replies import without_thinking
from outpace.redaction import redact
from outpace.run.isolation.hiding import Hiding, hide_paths

_ATTEMPTS = 5
_BACK_OFF = tenacity.wait_exponential(0.7) + tenacity.wait_random(0, 0.3)
_LONGEST_WAIT_SECONDS = 60.0
_CHARACTERS_PER_TOKEN = 3
_SHORTEST_ANSWER_TOKENS = 256


class NoAnswer(Exception):
    """The model gave no answer. The message says why."""


class TooLong(NoAnswer):
    """The prompt is too long for the model."""


class Model:
    def __init__(self, options: ModelOptions, deadline: float = math.inf) -> None:
        self._options = options
        self.deadline = deadline
        self._backend = _backend(options)
        self._reply_tokens = options.reply_tokens
        self._usage = Usage()
        self._usage_lock = threading.Lock()
        self.is_kept_from_hidden_files = True
        self._store: Callable[[Usage], None] = lambda usage: None

    def book_to(self, earlier: Usage | None, store: Callable[[Usage], None]) -> None:
        """Add the usage of earlier commands, and call `store` with the total on every change."""
        self._usage = self._usage.plus(earlier or Usage())
        self._store = store
        store(self._usage)

    def hide(self, paths: list[Path], isolation: str) -> None:
        """Hide these paths from a coding agent, which runs on this machine.

        A model behind an API sees only its prompts, so nothing needs hiding from it.
        """
        if isinstance(self._backend, Agent):
            found = hide_paths(isolation, paths)
            self._backend.hiding = found or Hiding()
            self.is_kept_from_hidden_files = found is not None

    @property
    def edits_files(self) -> bool:
        return self._backend.edits_files

    def require_access(self) -> None:
        """Raise OutpaceError if the model cannot be used, or a cost limit cannot be applied to it.

        A busy or confused server passes: it has accepted the key, which is all that this asks.
        """
        name = self._options.name
        step = "Check --model, --model-url and the key in the environment. Nothing was run."
        try:
            answer = self._attempt("Answer with the one word OK.", {}, 16, attempts=2)
        except Failure as failure:
            if failure.kind not in ("passing", "slow"):
                raise OutpaceError(
                    redact(f"The model {name} cannot be used: {str(failure).rstrip('.')}."), step
                ) from None
            return
        if self._options.most_dollars is not None and answer.dollars is None:
            raise OutpaceError(
                f"The price of {name} is not known, so --model-cost cannot hold.",
                "Use --model-tokens.",
            )

    def ask(
        self,
        prompt: str,
        files: Texts | None = None,
        most_tokens: int | None = None,
        spare_tokens: int = 0,
    ) -> ModelAnswer:
        """Return the model's answer, or raise NoAnswer.

        A request that could overrun a budget is not made. `spare_tokens` of the budget are kept for
        later requests.
        """
        options = self._options
        usage = self._usage
        asked = len(prompt) // _CHARACTERS_PER_TOKEN
        room = options.most_tokens - usage.tokens - asked
        if options.most_dollars is not None and usage.dollars:
            # An answer's tokens cost more than the mean so far, so the limit can be overrun by
            # part of one answer.
            affordable = int((options.most_dollars - usage.dollars) * usage.tokens / usage.dollars)
            room = min(room, affordable - asked)
        room -= spare_tokens
        if room < _SHORTEST_ANSWER_TOKENS:
            raise NoAnswer("its budget of tokens or money is spent")
        try:
            return self._attempt(
                prompt, files or {}, min(room, most_tokens or room, self._reply_tokens), _ATTEMPTS
            )
        except Failure as failure:
            error_type = TooLong if failure.kind == "too_long" else NoAnswer
            raise error_type(redact(str(failure))) from None

    def _attempt(self, prompt: str, files: Texts, most_tokens: int, attempts: int) -> ModelAnswer:
        def request() -> ModelAnswer:
            nonlocal most_tokens
            seconds = min(self._options.timeout_seconds, self.deadline - clock.now())
            if seconds <= 0:
                raise Failure("passing", "the time ran out")
            try:
                return self._record(prompt, self._backend.ask(prompt, files, most_tokens, seconds))
            except Failure as failure:
                log.debug("a request to the model failed (%s): %s", failure.kind, failure)
                if failure.kind == "slow" and self._options.url:
                    # A small model may write until it is stopped.
                    most_tokens = max(most_tokens // 4, min(most_tokens, _SHORTEST_ANSWER_TOKENS))
                    self._reply_tokens = min(
                        self._reply_tokens, max(self._reply_tokens // 4, _SHORTEST_ANSWER_TOKENS)
                    )
                raise

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                lambda error: isinstance(error, Failure) and error.may_pass
            ),
            wait=_wait_seconds,
            stop=lambda state: state.attempt_number >= attempts or self._waits_too_long(state),
            reraise=True,
        )
        return retrying(request)

    def _waits_too_long(self, state: tenacity.RetryCallState) -> bool:
        wait = state.upcoming_sleep
        most_seconds = _LONGEST_WAIT_SECONDS + self._options.timeout_seconds
        took_too_long = state.attempt_number > 1 and (state.seconds_since_start or 0) > most_seconds
        return took_too_long or wait > _LONGEST_WAIT_SECONDS or clock.now() + wait > self.deadline

    def _record(self, prompt: str, answer: ModelAnswer) -> ModelAnswer:
        """Add the request to the usage, and return the answer without its thinking."""
        tokens = answer.tokens or (len(prompt) + len(answer.text)) // _CHARACTERS_PER_TOKEN
        with self._usage_lock:
            self._usage = self._usage.plus(Usage(requests=1, tokens=tokens, dollars=answer.dollars))
            self._store(self._usage)
        return replace(answer, text=without_thinking(answer.text))


def _wait_seconds(state: tenacity.RetryCallState) -> float:
    """Return the exponential back-off, or the wait that the server asked for if that is longer."""
    failure = state.outcome and state.outcome.exception()
    return max(_BACK_OFF(state), failure.wait_seconds if isinstance(failure, Failure) else 0.0)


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
