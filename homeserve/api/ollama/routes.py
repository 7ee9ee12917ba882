"""Ollama's dialect."""

from homeserve.api.handler import writing_text
from homeserve.api.manage import check_name, read_about_model
from homeserve.api.ollama import models, requests
from homeserve.api.ollama.pull import pull
from homeserve.api.ollama.replies import error_body
from homeserve.api.routing import Call, Dialect, Json, Route


async def _tags(call: Call) -> Json:
    return {"models": [tag for preset in call.names.presets for tag in models.tags(preset, call.caller)]}


async def _ps(call: Call) -> Json:
    served, caller, presets = call.backend.models, call.caller, call.names.presets
    ready = (model for model in served if model.state == "ready")
    return {
        "models": [row for m in ready for row in models.loaded(m, presets, caller, served.expires_in_s(m))]
    }


async def _show(call: Call) -> Json:
    name = (await read_about_model(call)).model
    check_name(call, name)
    return models.show(call.names.find(name) or call.names.default)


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
        Route("POST", "/api/pull", "user", pull),
        Route("GET", "/api/version", "user", _version),
    ),
    error_body=error_body,
    exact_names=True,
)
