"""A request's own sampling beats the config's, which beats the model file's, which beats ours."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from pydantic import ValidationError

from homeserve.config.settings import SamplingSettings
from homeserve.values.jobs import Sampling

_IN_GGUF = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repeat_penalty": "general.sampling.penalty_repeat",
    "repeat_last_n": "general.sampling.penalty_last_n",
}


def settle_sampling(
    asked: Mapping[str, Any], configured: SamplingSettings, metadata: Mapping[str, object]
) -> Sampling:
    """Take each sampling value from the request, else the config, else the GGUF, else our default."""
    return Sampling(**{**_recommended(metadata), **configured.model_dump(exclude_none=True), **asked})


def _recommended(metadata: Mapping[str, object]) -> dict[str, Any]:
    """The sampling values in a GGUF's metadata. Invalid ones are skipped, as the user cannot fix them."""
    found: dict[str, Any] = {}
    for name, key in _IN_GGUF.items():
        if isinstance(value := metadata.get(key), int | float):
            value = max(value, 0) if name == "top_k" else value
            with suppress(ValidationError):
                # The file holds 32-bit numbers, in which 0.6 is 0.60000002.
                found |= SamplingSettings.model_validate({name: f"{value:.7g}"}).model_dump(include={name})
    return found
