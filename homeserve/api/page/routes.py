"""The chat page's static files and its two private API routes, which may change with any release."""

from starlette.responses import Response
from starlette.types import ASGIApp

from homeserve.api.dialect import encode
from homeserve.api.openai import requests
from homeserve.api.openai.replies import error_body
from homeserve.api.page.files import file_routes
from homeserve.api.page.stream import PageHandler
from homeserve.api.routing import Call, Dialect, Json, Route
from homeserve.kinds.text.model import ChatModel


async def _session(call: Call) -> Response:
    backend, key = call.backend, call.caller.key
    session = {
        "person": key.name if key else "",
        "models": [_entry(model) for model in backend.models if isinstance(model, ChatModel)],
        "body_bytes": backend.settings.limits.body_bytes,
    }
    return Response(encode(session), headers={"Cache-Control": "no-store"}, media_type="application/json")


def _entry(model: ChatModel) -> Json:
    """Describe a model for the page's picker. Raises RequestError while the daemon is starting."""
    return {"name": model.name, "thinks": model.traits.thinks, "sees": model.sees}


async def _reply(call: Call) -> ASGIApp:
    return PageHandler(call, requests.chat)


PAGE = Dialect(
    prefixes=("/chat",),
    routes=(
        Route("GET", "/chat/session", "user", _session),
        Route("POST", "/chat/reply", "user", _reply),
        *file_routes(),
    ),
    error_body=error_body,
)
