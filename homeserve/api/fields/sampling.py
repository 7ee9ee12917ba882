"""A request's sampling and stop fields, and the defaults for those that it leaves out."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AliasChoices, Field, ValidationError, WrapValidator, field_validator

from homeserve.api.body import Body
from homeserve.api.routing import not_offered
from homeserve.config.settings import SamplingSettings
from homeserve.values.jobs import Sampling

MAX_BIASED_TOKENS = 1024

_DEFAULT = Sampling()
# Samplers and options that we lack, each with the values at which it asks for nothing more than we do.
LACKING_OPTIONS = {
    "mirostat": (0,),
    "mirostat_mode": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
    "dynatemp_range": (0,),
    "top_n_sigma": (0, -1),
    "top_a": (0,),
    "tfs_z": (0, 1),
    "length_penalty": (1,),
    "num_keep": (0,),
    "n_keep": (0,),
    "shift": (False,),
    "store": (False,),
    "cache_prompt": (True,),
    "n_cmpl": (1,),
}

Bias = Annotated[
    float,
    Field(ge=-100, le=100),
    WrapValidator(lambda bias, check: -math.inf if bias is False else check(bias)),  # llama-server's ban
]
_IN_GGUF = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repeat_penalty": "general.sampling.penalty_repeat",
    "repeat_last_n": "general.sampling.penalty_last_n",
}


class SamplingFields(Body):
    """The sampling fields of a body. Their bounds keep llama.cpp's 32-bit arithmetic finite."""

    temperature: float = Field(_DEFAULT.temperature, ge=0, le=100)
    top_k: int = Field(_DEFAULT.top_k, ge=-1, lt=2**31)
    top_p: float = Field(_DEFAULT.top_p, ge=0, le=1)
    min_p: float = Field(_DEFAULT.min_p, ge=0, le=1)
    typical_p: float = Field(_DEFAULT.typical_p, ge=0, le=1)
    seed: int = Field(-1, validation_alias=AliasChoices("seed", "random_seed"))
    repeat_penalty: float = Field(
        _DEFAULT.repeat_penalty,
        ge=0,
        le=100,
        validation_alias=AliasChoices("repeat_penalty", "repetition_penalty"),
    )
    repeat_last_n: int = Field(_DEFAULT.repeat_last_n, ge=-1, lt=2**31)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[int, Bias] = Field({}, max_length=MAX_BIASED_TOKENS)
    ignore_eos: bool = False
    stop: tuple[str, ...] = Field((), fail_fast=True, validation_alias=AliasChoices("stop", "stop_sequences"))
    max_tokens: int = Field(
        -1,
        ge=-1,
        validation_alias=AliasChoices(
            "max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens"
        ),
    )
    n_predict: int = Field(-1, validation_alias=AliasChoices("n_predict", "num_predict"))

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stop_strings(cls, stop: object) -> object:
        strings = [stop] if isinstance(stop, str) else stop
        return (
            [string for string in strings if string not in ("", None)] if isinstance(strings, list) else stop
        )

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _map_biases(cls, biases: object) -> object:
        if isinstance(biases, list):
            if not all(isinstance(p, list) and len(p) == 2 and isinstance(p[0], int | str) for p in biases):
                raise ValueError("should map token ids to biases, or list [id, bias] pairs")
            biases = dict(biases)
        if isinstance(biases, dict) and not all(str(key).strip(" +-").isdecimal() for key in biases):
            raise not_offered("`logit_bias` by words", "Name token ids.", param="logit_bias")
        return biases

    @property
    def others(self) -> dict[str, Any]:
        """The fields that this class does not declare."""
        return self.model_extra or {}

    def sampling(self) -> dict[str, Any]:
        """The fields of `Sampling` that the client has set. `resolve_sampling` fills in the rest."""
        converted = {
            "top_k": max(self.top_k, 0),
            "seed": None if self.seed == -1 else self.seed % 2**64,
            # Clients send 0 for "none", where the sampler would divide by it.
            "repeat_penalty": max(self.repeat_penalty or 1, 0.01),
            "typical_p": self.typical_p or 1,
            "logit_bias": tuple(self.logit_bias.items()),
        }
        chosen = self.model_fields_set & SamplingFields.model_fields.keys() & set(Sampling.__slots__)
        return {name: converted.get(name, getattr(self, name)) for name in chosen}

    def reply_tokens(self) -> int | None:
        """The reply's token limit. None sets no limit, and 0 only warms the cache."""
        limits = (self.max_tokens or -1, self.n_predict)
        return min((limit for limit in limits if limit >= 0), default=None)

    def ignored(self) -> list[str]:
        """Name the parts of the body that take no effect."""
        lacking = (name for name, off in LACKING_OPTIONS.items() if self.others.get(name, off[0]) not in off)
        return [*lacking, *self.unread()]


def resolve_sampling(
    asked: Mapping[str, Any], configured: SamplingSettings, metadata: Mapping[str, object]
) -> Sampling:
    """Take each sampling value from the request, else the config, else the GGUF, else our default."""
    preset = configured.model_dump(include=set(Sampling.__slots__), exclude_none=True)
    return Sampling(**{**_recommended(metadata), **preset, **asked})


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
