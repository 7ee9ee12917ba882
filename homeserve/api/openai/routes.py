"""The routes of OpenAI's API, and its model list."""

from homeserve.api.handler import writing_text
from homeserve.api.manage import listed_names
from homeserve.api.openai import requests
from homeserve.api.openai.replies import error_body
from homeserve.api.routing import Call, Dialect, Json, Route
from homeserve.kinds.model import Model


def _entry(model: Model, name: str) -> Json:
    """Describe a model as an item of `/v1/models`."""
    listing = model.listing
    return {
        "id": name,
        "object": "model",
        "created": int(listing.modified_at.timestamp()),
        "owned_by": "homeserve",
        "max_model_len": listing.context_tokens,  # vLLM's field, which several apps read
        "meta": {"n_ctx": listing.context_tokens, "n_params": listing.parameters},  # llama-server's
        "architecture": {"input_modalities": ["text", *["image"] * model.sees]},
    }


async def _list_models(call: Call) -> Json:
    presets = call.names.presets
    entries = [_entry(preset.model, name) for preset in presets for name in listed_names(preset, call.caller)]
    return {"object": "list", "data": entries}


async def _describe_model(call: Call) -> Json:
    name = call.http.path_params["id"]
    if found := call.names.find(name):
        return _entry(found.model, name)
    return _entry(call.names.default.model, call.names.default.name)


OPENAI = Dialect(
    prefixes=("/v1/",),
    routes=(
        Route("POST", "/v1/chat/completions", "user", writing_text(requests.chat)),
        Route("POST", "/v1/completions", "user", writing_text(requests.completion)),
        # For llama-server's clients, and base URLs pasted without their /v1.
        Route("POST", "/chat/completions", "user", writing_text(requests.chat)),
        Route("GET", "/models", "user", _list_models),
        Route("GET", "/v1/models", "user", _list_models),
        Route("GET", "/v1/models/{id:path}", "user", _describe_model),
    ),
    error_body=error_body,
)
