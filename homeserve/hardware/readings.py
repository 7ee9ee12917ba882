"""One snapshot of the box. It is part of `/status`, so field names are public: add, never rename."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Vendor = Literal["nvidia", "amd", "intel", "other"]
GpuBackend = Literal["cuda", "rocm", "vulkan", "sycl", "metal"]


class Reading(BaseModel):
    model_config = ConfigDict(frozen=True)


class Card(Reading):
    name: str
    vendor: Vendor = "other"
    pci_address: str | None = None
    """Such as 0000:01:00.0. Unlike an index it survives a reboot, so it is what `device` should hold."""
    unified: bool = False
    """An integrated GPU, which draws on host RAM. Its own figures cover only what the firmware set aside."""
    problem: str | None = None
    """Why its driver does not answer, and the way out."""
    obstacles: tuple[tuple[GpuBackend, str], ...] = Field(default=(), exclude=True)
    """For each backend, what stops this process from using the card, and the fix. It depends on the user."""
    compute_units: int | None = None
    """How many compute units an AMD GPU has."""
    compute_capability: tuple[int, int] | None = None
    """An NVIDIA card's generation, such as (8, 6)."""
    total_bytes: int | None = None
    used_bytes: int | None = None
    free_bytes: int | None = None
    """This is less than total minus used if the driver keeps a reserve."""
    load_percent: float | None = None
    temperature_c: float | None = None
    power_w: float | None = None
    power_limit_w: float | None = None


class Cpu(Reading):
    name: str | None = None
    cores: int | None = None
    """Physical cores that this process may use, within its affinity and its cgroup's quota."""
    load_percent: float | None = None
    """The mean load since the previous reading."""


class Ram(Reading):
    total_bytes: int | None = None
    used_bytes: int | None = None
    free_bytes: int | None = None
    """What can be had without swapping: file cache counts as free."""
    limited: bool = False
    """The figures are a cgroup's, as in a container, and not the whole box's."""
    swap_used_bytes: int | None = None


class Machine(Reading):
    cards: tuple[Card, ...] = ()
    """In order of PCI address."""
    cpu: Cpu = Cpu()
    ram: Ram = Ram()
    backends: tuple[GpuBackend, ...] = ()
    """The GPU backends that the installed engine was built with."""
