"""Find a model's projector, and what it needs on a card or on the CPU."""

from dataclasses import dataclass

from homeserve.config.settings import Settings
from homeserve.config.units import MIB
from homeserve.llama.dry_run import dry_run_projector
from homeserve.models.companions import choose_reference, inspect_projector
from homeserve.models.locate import ModelInfo, dry_run_file
from homeserve.sizing.allocation import DRIVER_LIBRARY_BYTES, card_runtime_bytes
from homeserve.sizing.cache import F32_BYTES
from homeserve.values.engine import Device, EngineParams, Placement, Vision
from homeserve.values.errors import ConfigError, HomeserveError
from homeserve.values.pictures import ProjectorUsage

_READER_BYTES = 400 * MIB
"""The peak RAM of the process that decodes pictures, with one of the largest size."""
_ENCODER_BYTES = 250 * MIB
"""The encoder's RAM beyond its projector: the interpreter, the vocabulary, and a picture as floats."""
_STORE_ROWS = 16_384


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
        """The encoder's parameters. Its store fits one conversation's pictures, up to the pool's size."""
        store_rows = min(max(params.context_tokens, _STORE_ROWS), params.pool_tokens)
        return Vision(
            self.reference, self.usage.picture_tokens, F32_BYTES * self.width, store_rows, placement
        )


def survey_projector(settings: Settings, model: ModelInfo) -> tuple[Projector | None, tuple[str, ...]]:
    """Find and measure the model's projector, and return it with any notes for the owner.

    A problem with one that the settings name raises ConfigError. Under `auto` it is only a note.
    """
    try:
        if not (reference := choose_reference(settings, ask_hub=not model.path)):
            return None, ()
        info = inspect_projector(reference, model)
        with dry_run_file(info) as path:
            usage = dry_run_projector(path)
    except HomeserveError as error:
        if settings.projector != "auto":
            raise ConfigError(f"`projector`: {error}") from None
        return None, (f"Pictures are off, since the model's projector cannot be used: {error}",)
    layers = 1 + model.header.get("n_deepstack_layers", 0)  # Qwen3-VL feeds a picture to several
    return Projector(reference, usage, layers * model.header.get("embedding_length")), ()
