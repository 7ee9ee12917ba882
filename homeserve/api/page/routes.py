"""The chat page's static files and its two private API routes, which may change with any release."""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path

from starlette.responses import Response
from starlette.types import ASGIApp

from homeserve.api.dialect import encode
from homeserve.api.openai import requests
from homeserve.api.openai.replies import error_body
from homeserve.api.page.stream import PageHandler
from homeserve.api.routing import Call, Dialect, Json, Route
from homeserve.kinds.text.model import ChatModel

FOLDER = Path(__file__).with_name("static")

_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
    ".png": "image/png",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # so that no text can be parsed as markup, even by mistake
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Cache-Control": "no-cache",  # revalidated each time, so an upgrade never mixes old modules with new
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "X-DNS-Prefetch-Control": "off",  # over plain HTTP, browsers look up the host of every link in sight
}


@cache
def _read(path: Path) -> tuple[bytes, str]:
    content = path.read_bytes()
    return content, f'"{hashlib.sha256(content).hexdigest()[:16]}"'


@dataclass(frozen=True, slots=True)
class _File:
    """Serves one of the page's static files, under a policy that lets it load nothing from elsewhere."""

    path: Path

    async def __call__(self, call: Call) -> Response:
        content, tag = _read(self.path)
        headers = _HEADERS | {"ETag": tag}
        if tag in call.http.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=_TYPES[self.path.suffix])


def _file_routes() -> list[Route]:
    paths = {
        "/chat" if path.name == "index.html" else f"/chat/{path.name}": path
        for path in FOLDER.iterdir()
        if path.suffix in _TYPES
    }
    return [Route("GET", address, "page", _File(path)) for address, path in paths.items()]


async def _session(call: Call) -> Response:
    backend, key, rules, presets = call.backend, call.caller.key, call.caller.rules, call.names.presets
    session = {
        "person": key.name if key else "",
        "models": [_entry(each.name, each.model) for each in presets if isinstance(each.model, ChatModel)],
        "outside_hours": "" if rules.is_open(datetime.now()) else rules.hours,
        "body_bytes": backend.settings.limits.body_bytes,
    }
    return Response(encode(session), headers={"Cache-Control": "no-store"}, media_type="application/json")


def _entry(name: str, model: ChatModel) -> Json:
    """Describe a model for the page's picker. Raises RequestError while the daemon is starting."""
    return {"name": name, "thinks": model.traits.thinks, "sees": model.sees}


async def _reply(call: Call) -> ASGIApp:
    return PageHandler(call, requests.chat)


PAGE = Dialect(
    prefixes=("/chat",),
    routes=(
        Route("GET", "/chat/session", "user", _session),
        Route("POST", "/chat/reply", "user", _reply),
        *_file_routes(),
    ),
    error_body=error_body,
)
