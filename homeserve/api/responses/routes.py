"""The Responses API's routes."""

from starlette.types import ASGIApp

from homeserve.api.counting import counting_tokens
from homeserve.api.handler import TextHandler
from homeserve.api.openai.replies import error_body
from homeserve.api.responses import requests
from homeserve.api.routing import Call, Dialect, Route
from homeserve.values.errors import ContextExceededError, RequestError


class _ResponseHandler(TextHandler):
    def _belongs_in_stream(self, error: RequestError) -> bool:
        """Codex knows that it must compact by `response.failed` alone, as OpenAI's own streams tell it."""
        return isinstance(error, ContextExceededError) or super()._belongs_in_stream(error)


async def _respond(call: Call) -> ASGIApp:
    return _ResponseHandler(call, requests.response)


_count = counting_tokens(requests.response, object="response.input_tokens")

RESPONSES = Dialect(
    prefixes=("/v1/responses",),
    routes=(
        Route("POST", "/v1/responses", "user", _respond),
        Route("POST", "/responses", "user", _respond),
        Route("POST", "/v1/responses/input_tokens", "user", _count),
    ),
    error_body=error_body,
)
