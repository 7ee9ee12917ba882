"""Ollama's dialect."""

from homeserve.api.handler import writing_text
from homeserve.api.ollama import models, requests
from homeserve.api.ollama.replies import error_body
from homeserve.api.routing import Call, Dialect, Json, Route


async def _tags(call: Call) -> Json:
    served = call.backend.models
    return {"models": [tag for model in served for tag in models.tags(model.listing, model.settings.aliases)]}


async def _ps(call: Call) -> Json:
    ready = (model for model in call.backend.models if model.state == "ready")
    return {
        "models": [models.loaded(model.listing, model.engine.worker.loaded.allocations) for model in ready]
    }


async def _show(call: Call) -> Json:
    model = call.backend.models.default
    return models.show(model.listing, model.traits)


async def _version(call: Call) -> Json:
    return {"version": models.API_VERSION, "homeserve_version": call.backend.version}


OLLAMA = Dialect(
    prefixes=("/api/",),
    routes=(
        Route("POST", "/api/chat", "user", writing_text(requests.chat)),
        Route("POST", "/api/generate", "user", writing_text(requests.generate)),
        Route("GET", "/api/tags", "user", _tags),
        Route("GET", "/api/ps", "user", _ps),
        Route("POST", "/api/show", "user", _show),
        Route("GET", "/api/version", "user", _version),
    ),
    error_body=error_body,
)
