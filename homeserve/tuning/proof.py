"""What a worst-case replay vouches for. The wizard records it, and the doctor compares it with today."""

from datetime import date
from importlib.metadata import version

from homeserve.config.settings import Proof, Settings
from homeserve.hardware import Machine
from homeserve.hardware.build import describe_build
from homeserve.hardware.device import choose_device
from homeserve.models.locate import ModelInfo
from homeserve.values.geometry import Geometry


def describe_today(settings: Settings, model: ModelInfo, geometry: Geometry, machine: Machine) -> Proof:
    """The proof that a worst-case replay would earn if it passed now."""
    choice = choose_device(settings.device, machine)
    cards = ", ".join(card.name for card in choice.cards) or settings.device
    return Proof(
        # The size tells apart two quantisations that were saved under one name.
        model=f"{model.name} ({model.file_bytes:,} bytes)",
        device=cards if choice.gpu else "cpu",
        engine=f"llama-cpp-python {version('llama-cpp-python')} ({describe_build(machine)})",
        slots=geometry.slots,
        context=geometry.context_tokens,
        date=date.today().isoformat(),
    )


def differences(proof: Proof, today: Proof) -> list[str]:
    """Why the proof no longer holds, if it does not. Lower limits than those proven are still proven."""
    changed = [
        f"the {name} was {getattr(proof, name)} and is now {getattr(today, name)}"
        for name in ("model", "device", "engine")
        if getattr(proof, name) != getattr(today, name)
    ]
    raised = [
        f"`limits.{name}` was {getattr(proof, name):,} and is now {getattr(today, name):,}"
        for name in ("slots", "context")
        if getattr(today, name) > getattr(proof, name)
    ]
    return changed + raised
