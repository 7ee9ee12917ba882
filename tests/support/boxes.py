"""Made-up machines, for tests that must not depend on the one they run on, and what fits on them."""

from homeserve.config.units import GIB
from homeserve.hardware import Card, Cpu, Machine, Ram
from homeserve.kinds.survey import plan_models


def card(vram_gib=12, free_gib=None, **facts):
    free_gib = vram_gib if free_gib is None else free_gib
    defaults = {"name": "NVIDIA GeForce RTX 3060", "vendor": "nvidia", "pci_address": "0000:01:00.0"}
    sizes = vram_gib and {"total_bytes": int(vram_gib * GIB), "free_bytes": int(free_gib * GIB)}
    return Card(**defaults | (sizes or {}) | facts)


def box(*cards, ram_gib=32, free_gib=None, backends=None):
    """With a CUDA build if it has cards, unless told otherwise."""
    free_gib = ram_gib if free_gib is None else free_gib
    return Machine(
        cards=cards,
        cpu=Cpu(cores=4),
        ram=Ram(total_bytes=int(ram_gib * GIB), free_bytes=int(free_gib * GIB)),
        backends=(("cuda",) if cards else ()) if backends is None else backends,
    )


def estimate(settings, model, machine=None, *, quick=False):
    """Size one chat model, whose header has been read, as the daemon does."""
    combined = plan_models(settings, machine, quick=quick, inspected={None: model})
    return combined.estimate(combined.default)
