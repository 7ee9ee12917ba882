"""Read what a model's Modelfile added in Ollama (SYSTEM, MESSAGE, PARAMETER) as homeserve's settings."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import ValidationError

from homeserve.config.settings import ExampleMessage, SamplingSettings, Settings
from homeserve.models.errors import ModelError
from homeserve.models.ollama import OllamaModel

PARAMETER_NAMES = {"max_tokens": "num_predict"}
"""The sampling settings that Ollama has another name for."""
_NO_TEMPLATE = "{{.Prompt}}"
_OFF_UP_TO = {"max_tokens": 0, "seed": -1}
"""Ollama takes these values, and any lower, to mean no limit and a random seed."""


@dataclass(frozen=True)
class Modelfile:
    """The empty one stands for a model that did not come from Ollama."""

    system: str | None = None
    messages: tuple[ExampleMessage, ...] | None = None
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Checked values, by their names in `SamplingSettings`."""
    context_tokens: int = 0
    """Its `num_ctx`, or 0. That needs memory, so `pull` writes it into the config once it is seen to fit."""
    has_adapter: bool = False
    has_template: bool = False
    unused_parameters: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: OllamaModel) -> Self:
        """Raises ModelError if a part is damaged, since the model would then act like another."""
        try:
            return cls._read(model)
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else "it is damaged"
            raise ModelError(
                f"The Modelfile of Ollama's {model.name} cannot be read ({cause}). "
                "Pull or create the model again in Ollama."
            ) from None

    @classmethod
    def _read(cls, model: OllamaModel) -> Self:
        def text(layer: str) -> str:
            return model.layers[layer].read_bytes().decode(errors="replace") if layer in model.layers else ""

        parameters = dict(json.loads(text("params") or "{}") or {})
        context_tokens, sampling, unused = int(parameters.pop("num_ctx", 0)), dict[str, Any](), []
        for parameter, value in parameters.items():
            if (checked := _as_sampling(parameter, value)) is None:
                unused.append(f"{parameter} {value}"[:80])
            sampling |= checked or {}
        messages = tuple(  # not validated, which would strip their spaces
            ExampleMessage.model_construct(role=_role(each["role"]), content=str(each["content"]))
            for each in json.loads(text("messages") or "[]") or ()
        )
        has_template = "".join(text("template").split()) not in ("", _NO_TEMPLATE)
        adapted = "adapter" in model.layers
        return cls(text("system"), messages, sampling, context_tokens, adapted, has_template, tuple(unused))

    def beneath(self, settings: Settings) -> Settings:
        """Fill in the prompt and the sampling values that the config leaves out."""
        sampling = {**self.sampling, **settings.sampling.model_dump(exclude_none=True)}
        return settings.model_copy(
            update={
                "system": self.system if settings.system is None else settings.system,
                "messages": self.messages if settings.messages is None else settings.messages,
                "sampling": settings.sampling.model_copy(update=sampling),
            }
        )

    def notes(self, name: str) -> tuple[str, ...]:
        """Name the parts that homeserve cannot use."""
        parts = ["ADAPTER"] * self.has_adapter + [f"PARAMETER {each}" for each in self.unused_parameters]
        parts += ["TEMPLATE (the chat template in the model's file is used)"] * self.has_template
        return (f"Not carried over from Ollama's {name}: {', '.join(parts)}.",) if parts else ()


def _role(role: str) -> Any:
    return ExampleMessage.model_validate({"role": role, "content": ""}).role


def _as_sampling(parameter: str, value: object) -> dict[str, Any] | None:
    """Convert a parameter to a sampling setting. None if there is no such setting, or no such value."""
    name = next((ours for ours, its in PARAMETER_NAMES.items() if its == parameter), parameter)
    if isinstance(value, int | float) and name in _OFF_UP_TO and value <= _OFF_UP_TO[name]:
        return {}
    if isinstance(value, int | float) and name == "top_k":
        value = max(value, 0)
    try:
        return SamplingSettings.model_validate({name: value}).model_dump(include={name})
    except ValidationError:
        return None
