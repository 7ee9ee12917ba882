"""Choose the kind of engine (CPU, CUDA, Vulkan) from this box's cards and their drivers."""

import os
import platform
from dataclasses import dataclass
from pathlib import Path

from homeserve.config.units import GIB
from homeserve.hardware import Card, Machine, read_machine
from homeserve.hardware.device import DeviceChoice, choose_device
from homeserve.hardware.nvidia import read_cuda_version
from homeserve.install import system
from homeserve.install.candidate import Engine, Version, dotted
from homeserve.install.system import UnavailableError, has_library
from homeserve.values.engine import Placement


@dataclass(frozen=True, slots=True)
class Box:
    machine: Machine
    device: str = "auto"
    """The `device` setting, with `cpu` read as `auto`, since a GPU engine must be checked on a GPU."""
    cuda: Version | None = None
    """The newest CUDA version that NVIDIA's driver supports."""
    glibc: Version = (0, 0)
    architecture: str = "x86_64"

    def cards(self, engine: Engine) -> tuple[Card, ...]:
        """Return the cards that the daemon would use with this kind of engine."""
        return self._choice(engine).cards

    def placement(self, engine: Engine) -> Placement:
        choice = self._choice(engine)
        return Placement(gpu=choice.gpu, cards=choice.names)

    def _choice(self, engine: Engine) -> DeviceChoice:
        if engine == "cpu":
            return DeviceChoice(gpu=False)
        machine = self.machine.model_copy(update={"backends": (engine,)})
        # A mistyped card, or another engine's name for one, must not make every candidate fail.
        named = choose_device(self.device, machine)
        return named if len(named.cards) == len(named.names) else choose_device("auto", machine)

    @property
    def capabilities(self) -> list[Version]:
        return sorted({card.compute_capability for card in self.cards("cuda") if card.compute_capability})


def read_box(device: str) -> Box:
    library, version = platform.libc_ver()
    major, minor = map(int, version.split(".")[:2]) if library == "glibc" else (0, 0)
    device = "auto" if device.strip().lower() == "cpu" else device
    return Box(read_machine(), device, read_cuda_version(), (major, minor), platform.machine())


def choose_engine(box: Box) -> tuple[Engine, str]:
    """Return an engine and the reason for it."""
    if box.cuda and any(card.vendor == "nvidia" and not card.problem for card in box.cards("cuda")):
        return "cuda", f"NVIDIA's driver is loaded and runs CUDA {dotted(box.cuda)}."
    cards = box.cards("vulkan")
    for card in cards:
        wanted = not card.unified or box.device != "auto" or _is_large_apu(card)
        if card.vendor != "nvidia" and wanted and not card.problem:
            return "vulkan", f"this box has the {card.name}."
    if troubled := next((card for card in cards if card.problem and not card.unified), None):
        return "cpu", (
            f"the {troubled.name} cannot be used. {troubled.problem} Then run `homeserve engine install`."
        )
    if cards:
        return "cpu", "the only GPU is an integrated one. To use it, run `homeserve engine install vulkan`."
    return "cpu", "there is no graphics card."


def _is_large_apu(card: Card) -> bool:
    """Return whether an integrated AMD GPU is worth using: it has many units, or much reserved memory."""
    return card.vendor == "amd" and ((card.compute_units or 0) >= 24 or (card.total_bytes or 0) >= 8 * GIB)


def require_driver(engine: Engine, box: Box) -> None:
    """Raise UnavailableError, before anything is fetched, if no build of this engine could run."""
    if engine == "cpu":
        return
    cards = box.cards(engine)
    # Only Vulkan may do without the maker's kernel driver, as on nouveau.
    faults = [(engine != "vulkan" and card.problem) or dict(card.obstacles).get(engine) for card in cards]
    if faults and all(faults):
        raise UnavailableError(f"{cards[0].name}: {faults[0]}")
    if engine == "cuda" and not box.cuda:
        raise UnavailableError(
            "It needs NVIDIA's driver, and none answers. Install it (`sudo apt install nvidia-driver`, or "
            "`sudo ubuntu-drivers install`), reboot, and check `nvidia-smi`."
        )
    if engine == "cuda" and not has_library("libcuda.so.1"):
        raise system.CUDA_DRIVER.missing()
    if engine == "vulkan" and not has_library("libvulkan.so.1"):
        raise system.VULKAN_DRIVER.missing()


def rocm_dir() -> Path:
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm")
