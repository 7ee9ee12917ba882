"""The routes that are homeserve's own, in no other server's dialect."""

from starlette.responses import PlainTextResponse, Response

from homeserve.api import metrics
from homeserve.api.dialect import encode
from homeserve.api.openai.replies import error_body
from homeserve.api.routing import Call, Dialect, Json, Route
from homeserve.values.errors import RETRY_AFTER_S, RequestError


async def _root(call: Call) -> Response:
    return PlainTextResponse(
        "homeserve is running\n(and, for the apps that look for these words, Ollama is running)\n"
    )


async def health(call: Call) -> Json | Response:
    backend = call.backend
    if backend.serving:
        return {"status": "ok", "state": backend.state}
    body = {"status": "unavailable", "state": backend.state, "detail": backend.detail}
    return Response(encode(body), 503, {"Retry-After": str(RETRY_AFTER_S)}, "application/json")


async def _status(call: Call) -> Response:
    return Response((await call.backend.status()).model_dump_json(), media_type="application/json")


async def _metrics(call: Call) -> Response:
    return Response(call.backend.metrics.render(await call.backend.status()), media_type=metrics.CONTENT_TYPE)


async def _cancel(call: Call) -> Json:
    request_id = call.http.path_params["id"].rpartition("-")[2]  # A reply's `chatcmpl-...` will do too.
    if not call.backend.requests.cancel(request_id):
        raise RequestError("No such request is running or waiting. /status lists them.", 404, "not_found")
    return {"id": request_id, "cancelled": True}


OWN = Dialect(
    prefixes=("/",),
    routes=(
        Route("GET", "/", "user", _root),
        # Public, because the `ollama` command starts with this and cannot show why it is refused.
        Route("HEAD", "/", "public", _root),
        Route("GET", "/health", "public", health),
        Route("GET", "/status", "monitor", _status),
        Route("GET", "/metrics", "monitor", _metrics),
        Route("DELETE", "/requests/{id}", "admin", _cancel),
    ),
    error_body=error_body,
)
