"""The routes of llama-server's own API."""

from dataclasses import asdict

from starlette.responses import Response
from starlette.types import ASGIApp

from homeserve.api.dialect import Ending, encode
from homeserve.api.fields.sampling import resolve_sampling
from homeserve.api.handler import TextHandler, writing_text
from homeserve.api.llama import requests
from homeserve.api.llama.replies import ContentFormatter, error_body
from homeserve.api.manage import health
from homeserve.api.routing import Call, Dialect, Json, Route
from homeserve.kinds.text.model import ChatModel
from homeserve.serving.presets import Preset
from homeserve.values.errors import RequestError
from homeserve.values.jobs import Timings

_BUSY_CODES = ("queue_full", "queue_timeout", "key_limit_reached")


class _InfillHandler(TextHandler):
    def _preset_for(self, name: str) -> Preset[ChatModel]:
        """The named model, or else the first that can fill in the middle: editors often name none."""
        names = self._call.names
        able = (
            p.name for p in names.presets if isinstance(p.model, ChatModel) and p.model.traits.fills_in_middle
        )
        return names.resolve(name if names.find(name) else next(able, name))

    def _refusal(self, error: RequestError) -> Response:
        """When busy, send an empty completion instead of an error, which an editor would show in a pop-up."""
        if error.code not in _BUSY_CODES:
            return super()._refusal(error)
        preset = self._call.names.resolve(self._open_request.model)
        nothing = Ending("length", 0, 0, 0.0, Timings(), context_tokens=preset.model.listing.context_tokens)
        body = ContentFormatter(self._open_request.id, preset.name).whole((), nothing)
        return Response(
            encode(body), headers={"x-homeserve-refused": error.code}, media_type="application/json"
        )


async def _infill(call: Call) -> ASGIApp:
    return _InfillHandler(call, requests.infill)


async def _props(call: Call) -> Json:
    preset = call.names.resolve(call.http.query_params.get("model", ""))
    model, listing = preset.model, preset.model.listing
    sampling = asdict(resolve_sampling({}, preset.settings.sampling, listing.metadata))
    params = {name: value for name, value in sampling.items() if isinstance(value, int | float)}
    # These are always supported: homeserve works around a template that lacks them.
    abilities = ("tools", "tool_calls", "parallel_tool_calls", "system_role")
    return {
        "default_generation_settings": {"n_ctx": listing.context_tokens, "params": params},
        "total_slots": model.settings.limits.slots,
        "model_alias": preset.name,
        "model_path": preset.name,  # Clients show only the last part, and the real path is private.
        "modalities": {"vision": model.sees, "audio": False, "video": False},
        "chat_template": model.traits.template,
        "chat_template_caps": {f"supports_{ability}": True for ability in abilities},
        "build_info": f"homeserve {call.backend.version}",
        "is_sleeping": model.state == "sleeping",
    }


LLAMA_SERVER = Dialect(
    prefixes=(),
    routes=(
        Route("POST", "/infill", "user", _infill),
        Route("POST", "/completion", "user", writing_text(requests.completion)),
        Route("POST", "/completions", "user", writing_text(requests.completion)),
        Route("GET", "/props", "user", _props),
        Route("GET", "/v1/health", "public", health),
    ),
    error_body=error_body,
)
