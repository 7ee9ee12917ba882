"""The one description of an engine, read by both the estimator and the runner so they cannot drift."""

from dataclasses import dataclass, field
from typing import Literal

KvType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"]
HOST = "CPU"
"""Host RAM's name among the devices."""

EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
"""What `ram_expert_layers` keeps in host RAM, as a pattern that both Python and llama.cpp read."""


@dataclass(frozen=True, slots=True)
class Placement:
    """Where the weights go. The default is the CPU."""

    gpu: bool = False
    """A GPU of this box is expected: an engine whose weights did not land on one is not ready."""
    cards: tuple[str, ...] = ()
    """Each a PCI address or one of llama.cpp's device names or indexes. Empty means every card."""
    split: tuple[float, ...] = ()
    """Each device's share of the layers, lent ones first. Empty leaves it to llama.cpp."""
    gpu_layers: int | None = None
    """None means all of them. The output head counts as one."""
    ram_expert_layers: int = 0
    """How many of the first layers keep their experts in host RAM."""
    remote: tuple[str, ...] = ()
    """Each the HOST:PORT of a `homeserve lend`."""

    @property
    def offloads(self) -> bool:
        return self.gpu or bool(self.remote)


@dataclass(frozen=True, slots=True)
class Geometry:
    """Always with unified KV, `swa_full` off, flash attention, and one output for each sequence."""

    slots: int
    context_tokens: int
    pool_tokens: int
    sequences: int
    """The slots, plus spares that hold paused and warm conversations."""
    step_tokens: int = 512
    kv_type: KvType = "f16"
    threads: int = 1
    host_cache_bytes: int = 0
    """One bound for everything saved to host RAM: paused and warm conversations, and checkpoints."""
    placement: Placement = field(default_factory=Placement)


@dataclass(frozen=True, slots=True)
class Device:
    """A memory that an engine can use. A reading that cannot be taken is None."""

    name: str
    """As in an `Allocation`."""
    label: str
    total_bytes: int | None = None
    free_bytes: int | None = None
    unified: bool = False
    """An integrated GPU. The figures are what its driver lets it use, most of which comes out of RAM."""
    set_aside_bytes: int = 0
    """What the firmware has kept for an integrated GPU and is free. That part does not come out of RAM."""
    context_bytes: int | None = None
    """What the driver takes of it for each process."""
    pci_address: str | None = None
    lender: str | None = None
    """The HOST:PORT that lends it, if it is in another box."""


@dataclass(frozen=True, slots=True)
class Allocation:
    """What llama.cpp allocates on one device."""

    device: str
    weights_bytes: int
    cache_bytes: int
    compute_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.cache_bytes + self.compute_bytes


@dataclass(frozen=True, slots=True)
class Held:
    """What a running daemon holds, and would give back to one with new limits."""

    ram_bytes: int = 0
    allocations: tuple[Allocation, ...] = ()
    devices: tuple[Device, ...] = ()
