"""The Responses API's routes."""

from homeserve.api.counting import counting_tokens
from homeserve.api.handler import writing_text
from homeserve.api.openai.replies import error_body
from homeserve.api.responses import requests
from homeserve.api.routing import Dialect, Route

_respond = writing_text(requests.response)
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
