"""Find a model's projector, and what it needs on a card or on the CPU."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from homeserve.config.settings import Settings
from homeserve.config.units import MIB
from homeserve.llama.dry_run import dry_run_projector
from homeserve.models.companions import choose_reference, inspect_projector
from homeserve.models.locate import ModelInfo, write_hollow
from homeserve.sizing.allocation import DRIVER_LIBRARY_BYTES, card_runtime_bytes
from homeserve.values.engine import Device, EngineParams, Placement, Vision
from homeserve.values.errors import ConfigError, HomeserveError
from homeserve.values.pictures import ProjectorUsage

_READER_BYTES = 400 * MIB
"""The process that decodes, with a picture of the largest size."""
_ENCODER_BYTES = 250 * MIB
"""The encoder's interpreter and vocabulary, and a picture as floats."""
_STORE_ROWS = 16_384
_F32_BYTES = 4


@dataclass(frozen=True, slots=True)
class Projector:
    reference: str
    usage: ProjectorUsage
    width: int

    def ram_bytes(self, *, on_card: bool) -> int:
        return _READER_BYTES + _ENCODER_BYTES + (DRIVER_LIBRARY_BYTES if on_card else self.usage.size_bytes)

    def card_bytes(self, card: Device) -> int:
        return self.usage.size_bytes + card_runtime_bytes(card, self.usage.picture_tokens)

    def vision(self, params: EngineParams, placement: Placement) -> Vision:
        """Its store holds any one conversation's pictures, and never more than the pool could."""
        store_rows = min(max(params.context_tokens, _STORE_ROWS), params.pool_tokens)
        return Vision(
            self.reference, self.usage.picture_tokens, _F32_BYTES * self.width, store_rows, placement
        )


def survey_projector(settings: Settings, model: ModelInfo) -> tuple[Projector | None, tuple[str, ...]]:
    """And notes. Trouble with one that the owner named raises ConfigError; under `auto` it is only a note."""
    try:
        if not (reference := choose_reference(settings, ask_hub=not model.path)):
            return None, ()
        info = inspect_projector(reference, model)
        with tempfile.TemporaryDirectory(prefix="homeserve-") as folder:
            usage = dry_run_projector(write_hollow(info, Path(folder)))
    except HomeserveError as error:
        if settings.projector != "auto":
            raise ConfigError(f"`projector`: {error}") from None
        return None, (f"Pictures are off, since the model's projector cannot be used: {error}",)
    layers = 1 + model.header.get("n_deepstack_layers", 0)  # Qwen3-VL feeds a picture to several
    return Projector(reference, usage, layers * model.header.get("embedding_length")), ()
