"""What passes between the scheduler and a runner: plain data in both directions."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from homeserve.values.jobs import FinishReason, Token


@dataclass(frozen=True, slots=True)
class MemoryTraits:
    """What this model's memory can do, and what a copy of it weighs."""

    rewinds: bool = True
    """A sequence can be cut at any token. Sliding-window and recurrent memory needs a checkpoint there."""
    token_bytes: int = 0
    """For each token, in the layers that keep them all."""
    window_tokens: int = 0
    window_token_bytes: int = 0
    fixed_bytes: int = 0

    def checkpoint_bytes(self, tokens: int) -> int:
        return self.fixed_bytes + self.window_token_bytes * min(tokens, self.window_tokens)

    def sequence_bytes(self, tokens: int) -> int:
        return self.checkpoint_bytes(tokens) + self.token_bytes * tokens


class Trim(NamedTuple):
    """Keep only the first `tokens` of a sequence."""

    sequence: int
    tokens: int


class Share(NamedTuple):
    """Let an empty sequence use the cells of another's first `tokens`."""

    source: int
    sequence: int
    tokens: int


class Save(NamedTuple):
    """Copy a sequence to host RAM. A checkpoint is only the part of it that cannot be rewound."""

    sequence: int
    key: int
    checkpoint: bool


class Restore(NamedTuple):
    sequence: int
    key: int
    checkpoint: bool


class Forget(NamedTuple):
    key: int


Operation = Trim | Share | Save | Restore | Forget


class Chunk(NamedTuple):
    """Consecutive tokens of one request. A decode is a chunk of one."""

    request_id: str
    sequence: int
    start: int
    tokens: list[int]
    outputs: int
    """How many of its last tokens need logits."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


@dataclass(slots=True)
class Plan:
    """Carry out the operations in order, then compute all the chunks as one batch."""

    operations: list[Operation]
    chunks: list[Chunk]
    expected_s: float = 0.0
    over_target: bool = False
    """The step will outlast a reader's pause target, because no shorter one is efficient."""


@dataclass(slots=True)
class Result:
    compute_s: float = 0.0
    tokens: dict[str, list[Token]] = field(default_factory=dict)
    """What each request in the step said."""
    failures: dict[str, str] = field(default_factory=dict)
    """Why, for those that cannot go on."""
    cache_lost: bool = False
    """Nothing was computed, and the runner has cleared its memory."""


class Queued(NamedTuple):
    request_id: str


class Started(NamedTuple):
    """A request took a slot, for the first time or after a pause."""

    request_id: str
    slot: int
    cached_tokens: int


class Advanced(NamedTuple):
    """A request's part in one step."""

    request_id: str
    slot: int
    phase: Literal["prefill", "decode"]
    rows: int
    computed_tokens: int
    """In all, after the step."""
    tokens: list[Token]


class Paused(NamedTuple):
    request_id: str


class Finished(NamedTuple):
    request_id: str
    reason: FinishReason


class Failed(NamedTuple):
    request_id: str
    cause: str


Change = Queued | Started | Advanced | Paused | Finished | Failed
