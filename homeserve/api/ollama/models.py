"""The models, as Ollama's `tags`, `ps` and `show` describe them."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from homeserve.access import Caller
from homeserve.api.manage import listed_names
from homeserve.api.ollama.replies import timestamp
from homeserve.api.routing import Json
from homeserve.kinds.listing import ModelListing
from homeserve.kinds.model import Model
from homeserve.kinds.text.model import ChatModel
from homeserve.models.modelfile import PARAMETER_NAMES
from homeserve.serving.presets import Preset
from homeserve.values.engine import HOST
from homeserve.values.errors import RequestError

API_VERSION = "0.12.0"
"""The Ollama version that we report. Apps enable features by it: tools, thinking and schemas."""

_NEVER = timedelta(days=100 * 365)


def tags(preset: Preset[Model], caller: Caller) -> list[Json]:
    model = preset.model
    about = {"modified_at": timestamp(model.listing.modified_at), "capabilities": _capabilities(model)}
    return [_entry(model.listing, name) | about for name in _tagged_names(preset, caller)]


def loaded(
    model: Model, presets: Iterable[Preset[Model]], caller: Caller, expires_in_s: float | None
) -> list[Json]:
    """A model's rows in `/api/ps`: one per name for a front end, whose picker marks them, or else one."""
    allocations = model.worker.loaded.allocations
    remaining = (
        _NEVER if expires_in_s is None else timedelta(seconds=min(expires_in_s, _NEVER.total_seconds()))
    )
    about = {
        "size": sum(part.total_bytes for part in allocations),
        "size_vram": sum(part.total_bytes for part in allocations if part.device != HOST),
        "context_length": model.listing.context_tokens,
        "expires_at": timestamp(datetime.now(UTC) + remaining),
    }
    names = [name for preset in presets if preset.model is model for name in _tagged_names(preset, caller)]
    return [_entry(model.listing, name) | about for name in (names if caller.front_end else names[:1])]


def show(preset: Preset[Model]) -> Json:
    model, listing = preset.model, preset.model.listing
    return preset.settings.model_dump(include={"system", "messages"}, exclude_none=True) | {
        "template": model.traits.template if isinstance(model, ChatModel) else "",
        "parameters": _parameters(preset),
        "details": _details(listing),
        "model_info": {
            **listing.metadata,
            "general.parameter_count": listing.parameters,
            f"{listing.architecture}.context_length": listing.context_tokens,
        },
        "capabilities": _capabilities(model),
        "modified_at": timestamp(listing.modified_at),
    }


def _parameters(preset: Preset[Model]) -> str:
    """Write a preset's sampling as the lines of a Modelfile, with one line for each stop string."""
    values = preset.settings.sampling.model_dump(exclude_none=True)
    stops = [("stop", stop) for stop in values.pop("stop", ())]
    named = ((PARAMETER_NAMES.get(name, name), value) for name, value in values.items())
    lines = [("num_ctx", preset.model.listing.context_tokens), *named, *stops]
    return "\n".join(f"{name} {json.dumps(value, ensure_ascii=False)}" for name, value in lines)


def _capabilities(model: Model) -> list[str]:
    if not isinstance(model, ChatModel):
        return [model.kind]
    offered = {"completion": True, "tools": True, "vision": model.sees}
    with suppress(RequestError):  # the traits are unknown until the vocabulary has been read
        offered |= {"thinking": model.traits.thinks, "insert": model.traits.fills_in_middle}
    return [name for name, present in offered.items() if present]


def _tagged_names(preset: Preset[Model], caller: Caller) -> list[str]:
    return list(dict.fromkeys(map(_tagged, listed_names(preset, caller))))


def _tagged(name: str) -> str:
    return name if ":" in name else f"{name}:latest"


def _entry(listing: ModelListing, name: str) -> Json:
    # Apps use the digest only to tell entries apart. Hashing the weights would take minutes.
    digest = hashlib.sha256(f"{name} {listing.file_bytes} {listing.modified_at}".encode()).hexdigest()
    return {
        "name": name,
        "model": name,
        "size": listing.file_bytes,
        "digest": digest,
        "details": _details(listing),
    }


def _details(listing: ModelListing) -> Json:
    billions = listing.parameters / 1e9
    return {
        "parent_model": "",
        "format": "gguf",
        "family": listing.architecture,
        "families": [listing.architecture],
        "parameter_size": f"{billions:.1f}B" if billions >= 1 else f"{billions * 1000:.2f}M",
        "quantization_level": listing.quantization,
        "context_length": listing.context_tokens,
    }
