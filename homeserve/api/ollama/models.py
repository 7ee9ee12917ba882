"""The model, as Ollama's `tags`, `ps` and `show` describe one."""

import hashlib
from datetime import UTC, datetime, timedelta

from homeserve.api.ollama.replies import timestamp
from homeserve.api.routing import Json
from homeserve.engine.tokenizer_protocol import ModelTraits
from homeserve.serving.listing import ModelListing
from homeserve.values.geometry import HOST, Allocation

API_VERSION = "0.12.0"
"""Apps turn features on by Ollama's version. This one has what we offer: tools, thinking and schemas."""

_NEVER = timedelta(days=100 * 365)


def tags(listing: ModelListing, aliases: tuple[str, ...]) -> list[Json]:
    modified = {"modified_at": timestamp(listing.modified_at)}
    return [_entry(listing, name) | modified for name in dict.fromkeys(map(_tagged, listing.names(aliases)))]


def loaded(listing: ModelListing, allocations: list[Allocation]) -> Json:
    return _entry(listing, _tagged(listing.name)) | {
        "size": sum(part.total_bytes for part in allocations),
        "size_vram": sum(part.total_bytes for part in allocations if part.device != HOST),
        "context_length": listing.context_tokens,
        "expires_at": timestamp(datetime.now(UTC) + _NEVER),
    }


def show(listing: ModelListing, traits: ModelTraits) -> Json:
    offered = {"completion": True, "tools": True, "thinking": traits.thinks, "insert": traits.fills_in_middle}
    return {
        "template": traits.template,
        "parameters": f"num_ctx {listing.context_tokens}",
        "details": _details(listing),
        "model_info": {
            **listing.metadata,
            "general.parameter_count": listing.parameters,
            f"{listing.architecture}.context_length": listing.context_tokens,
        },
        "capabilities": [name for name, present in offered.items() if present],
        "modified_at": timestamp(listing.modified_at),
    }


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
    }
