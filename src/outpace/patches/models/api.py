"""A back end for models behind an API, through pydantic-ai.

It asks for plain text only, which every server can give.
"""

import asyncio
import contextlib
import os
from typing import Any

from pydantic_ai import exceptions
from pydantic_ai.direct import model_request
from pydantic_ai.messages import ModelRequest, ModelResponse
from pydantic_ai.models import Model, infer_model
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.profiles.openai import OpenAIModelProfile
from pydantic_ai.providers.openai_compatible import OpenAICompatibleProvider

from outpace.job.patch import Texts
from outpace.patches.models.backend import Failure, ModelAnswer

_TRANSIENT_STATUSES = (408, 409, 425, 429)


class Api:
    edits_files = False

    def __init__(self, name: str, url: str | None) -> None:
        self._name = name
        self._url = url

    def ask(self, prompt: str, files: Texts, most_tokens: int, seconds: float) -> ModelAnswer:
        try:
            response = asyncio.run(asyncio.wait_for(self._request(prompt, most_tokens), seconds))
        except TimeoutError:
            raise Failure("slow", f"no answer came in {seconds:.0f} s") from None
        except Exception as error:
            # A server may send anything, and the SDKs raise whatever that causes.
            raise _failure(error) from None
        dollars = None
        with contextlib.suppress(LookupError, ValueError, AssertionError):
            dollars = float(response.cost().total_price)
        return ModelAnswer(response.text or "", response.usage.total_tokens, dollars)

    async def _request(self, prompt: str, most_tokens: int) -> ModelResponse:
        async with self._model() as model:
            client: Any = getattr(model, "client", None)
            if hasattr(client, "max_retries"):
                client.max_retries = 0  # the caller retries, within the run's time
            request = ModelRequest.user_text_prompt(prompt)
            return await model_request(
                model, [request], model_settings={"max_tokens": most_tokens}, instrument=False
            )

    def _model(self) -> Model:
        provider, _, name = self._name.partition(":")
        url = self._url
        key = os.environ.get("OUTPACE_MODEL_KEY")
        if not url and provider == "openai" and (url := os.environ.get("OPENAI_BASE_URL")):
            key = key or os.environ.get("OPENAI_API_KEY")
        if not url:
            return infer_model(self._name)
        # Local servers know chat completions, and the older name of the length limit.
        profile = OpenAIModelProfile(openai_chat_supports_max_completion_tokens=False)
        server = OpenAICompatibleProvider("compatible", base_url=url, api_key=key, profile=profile)
        return OpenAIChatModel(name if provider == "openai" else self._name, provider=server)


def _failure(error: Exception) -> Failure:
    detail = " ".join(str(error).split())[:300] or type(error).__name__
    status = getattr(error, "status_code", 0)
    if isinstance(error, exceptions.ModelContextWindowExceededError) or status == 413:
        return Failure("too_long", detail)
    if isinstance(error, exceptions.UserError | exceptions.ModelQuotaExceededError | ImportError):
        return Failure("lasting", detail)
    if isinstance(error, exceptions.ModelConnectionError) and not isinstance(
        error, exceptions.ModelTimeoutError
    ):
        return Failure("unreachable", detail)
    lasting = 400 <= status < 500 and status not in _TRANSIENT_STATUSES
    return Failure(
        "lasting" if lasting else "passing", detail, getattr(error, "retry_after", None) or 0.0
    )
