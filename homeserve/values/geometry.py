"""The one description of an engine, read by both the estimator and the runner so they cannot drift."""

from dataclasses import dataclass, field, replace
from typing import Literal

KvType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"]
SIDE_TOKENS, SIDE_STEP_TOKENS = 1024, 256
"""What a drafting context holds of each request, and how much of it a fresh start reads."""
HIDDEN_ROWS = SIDE_STEP_TOKENS + 64
"""How many of the model's hidden rows each sequence keeps for its head."""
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
class Vision:
    """The encoder of pictures, which runs beside the worker."""

    projector: str
    """Named as a model is."""
    picture_tokens: int
    """The most that a picture is scaled to. A projector that cuts it into tiles may make more."""
    row_bytes: int
    store_rows: int
    """How many rows of encoded pictures are kept."""
    placement: Placement = field(default_factory=Placement)

    @property
    def store_bytes(self) -> int:
        return self.store_rows * self.row_bytes


@dataclass(frozen=True, slots=True)
class Geometry:
    """Always with unified KV, `swa_full` off, and flash attention."""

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
    draft_rows: int = 0
    """The most drafted tokens that one step verifies. 0 turns speculation off."""
    rollback_tokens: int = 0
    """The longest draft that recurrent memory can take back. It keeps a copy of its state for each."""
    mtp_head: bool = False
    """The model's multi-token prediction head is loaded, and drafts."""
    draft_model: str | None = None
    """The file of a smaller model that drafts."""
    vision: Vision | None = None
    expert_cache_bytes: int = 0
    """The most that the cards together give to copies of the experts that are kept in RAM."""

    @property
    def outputs(self) -> int:
        """The most rows of logits in one step."""
        return min(self.sequences + self.draft_rows, max(self.step_tokens, self.sequences))

    def on_cpu(self) -> "Geometry":
        """The same limits with no card. llama.cpp refuses an expert cache then."""
        return replace(self, placement=Placement(), expert_cache_bytes=0)

    def side(self) -> "Geometry":
        """Of the context in which a head or a draft model drafts. A draft model lies whole on one device."""
        own = Placement(self.placement.gpu, self.placement.cards, split=(1,))
        return Geometry(
            slots=self.slots,
            context_tokens=SIDE_TOKENS,
            pool_tokens=self.slots * SIDE_TOKENS,
            sequences=2 * self.slots,
            step_tokens=SIDE_STEP_TOKENS,
            threads=self.threads,
            placement=own if self.draft_model else self.placement,
        )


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
    """With the expert cache, which llama.cpp does not report apart."""
    compute_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.cache_bytes + self.compute_bytes

    def __add__(self, other: "Allocation") -> "Allocation":
        return Allocation(
            self.device,
            self.weights_bytes + other.weights_bytes,
            self.cache_bytes + other.cache_bytes,
            self.compute_bytes + other.compute_bytes,
        )


@dataclass(frozen=True, slots=True)
class Held:
    """What a running daemon holds, and would give back to one with new limits."""

    ram_bytes: int = 0
    allocations: tuple[Allocation, ...] = ()
    devices: tuple[Device, ...] = ()
