"""The routes of Anthropic's Messages API."""

from homeserve.api.anthropic import requests
from homeserve.api.anthropic.replies import error_body
from homeserve.api.counting import counting_tokens
from homeserve.api.handler import writing_text
from homeserve.api.routing import Dialect, Route

ANTHROPIC = Dialect(
    prefixes=("/v1/messages",),
    routes=(
        Route("POST", "/v1/messages", "user", writing_text(requests.message)),
        Route("POST", "/v1/messages/count_tokens", "user", counting_tokens(requests.message)),
    ),
    error_body=error_body,
)
