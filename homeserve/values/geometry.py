"""The one description of an engine, read by both the estimator and the runner so they cannot drift."""

from dataclasses import dataclass, field
from typing import Literal

KvType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0"]

EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
"""What `ram_expert_layers` keeps in host RAM, as a pattern that both Python and llama.cpp read."""


@dataclass(frozen=True, slots=True)
class Placement:
    """Where the weights go. The default is the CPU."""

    gpu: bool = False
    """A GPU is expected: an engine whose weights did not land on one is not ready."""
    cards: tuple[str, ...] = ()
    """Each a PCI address or one of llama.cpp's device names or indexes. Empty means every card."""
    split: tuple[float, ...] = ()
    """Each card's share of the layers. Empty means by free memory."""
    gpu_layers: int | None = None
    """None means all of them. The output head counts as one."""
    ram_expert_layers: int = 0
    """How many of the first layers keep their experts in host RAM."""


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
class Allocation:
    """What llama.cpp allocates on one device. Host RAM is the device "CPU"."""

    device: str
    weights_bytes: int
    cache_bytes: int
    compute_bytes: int
