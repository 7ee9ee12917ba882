"""The model list, as OpenAI words it."""

from homeserve.api.routing import Json
from homeserve.kinds.model import Model


def entry(model: Model, name: str) -> Json:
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
