"""The page's files. They are the same for everyone, and the browser is told to run and load nothing else."""

import hashlib
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from starlette.responses import Response

from homeserve.api.routing import Call, Route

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


def file_routes() -> list[Route]:
    paths = {
        "/chat" if path.name == "index.html" else f"/chat/{path.name}": path
        for path in FOLDER.iterdir()
        if path.suffix in _TYPES
    }
    return [Route("GET", address, "page", _File(path)) for address, path in paths.items()]
