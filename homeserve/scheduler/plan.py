"""Plain data: the scheduler's `Plan` for a step, the runner's `Result`, and the changes to requests."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from homeserve.scheduler.costs import StepShape
from homeserve.values.jobs import FinishReason, Token
from homeserve.values.pictures import Block

NO_REQUEST = ""
"""The request id of a chunk that reads ahead for a chat's next turn."""
_NO_STEP = StepShape(0)


@dataclass(frozen=True, slots=True)
class MemoryTraits:
    """What this model's KV cache or recurrent state supports, and how large a saved copy of it is."""

    rewinds: bool = True
    """A sequence can be cut at any token. Sliding-window and recurrent memory needs a checkpoint there."""
    token_bytes: int = 0
    """Bytes per token in the full-attention layers."""
    window_tokens: int = 0
    window_token_bytes: int = 0
    fixed_bytes: int = 0
    recurrent: bool = False
    """The model has recurrent layers, so llama.cpp makes one forward pass per chunk length in a step."""
    rollback_tokens: int = 0
    """How many of the last step's tokens can always be rolled back, as after a rejected draft."""

    def shape_of(self, chunks: "list[Chunk]", pool_cells: int = 0, moved_bytes: int = 0) -> StepShape:
        rows = outputs = positions = cells = 0
        for _, _, start, tokens, wanted, _, _ in chunks:
            rows, outputs, cells = rows + len(tokens), outputs + wanted, cells + start + len(tokens)
            positions += len(tokens) * (2 * start + len(tokens)) // 2
        lengths = [len(chunk.tokens) for chunk in chunks if not chunk.block]
        passes = len(chunks) - len(lengths) + (len(set(lengths)) if self.recurrent else bool(lengths))
        return StepShape(
            rows, outputs, positions / rows, cells, max(pool_cells + rows - cells, 0), passes, moved_bytes
        )

    def checkpoint_bytes(self, tokens: int) -> int:
        return self.fixed_bytes + self.window_token_bytes * min(tokens, self.window_tokens)

    def sequence_bytes(self, tokens: int) -> int:
        return self.checkpoint_bytes(tokens) + self.token_bytes * tokens


class Trim(NamedTuple):
    """Keep only the first `tokens` of a sequence."""

    sequence: int
    tokens: int
    lag: int = 0
    """Token index minus llama.cpp position at the cut. A picture has more tokens than positions."""


class Share(NamedTuple):
    """Let an empty sequence use the cells of another's first `tokens`."""

    source: int
    sequence: int
    tokens: int
    lag: int = 0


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
    lag: int = 0
    """Token index minus llama.cpp position. A picture laid out on a grid has more tokens than positions."""
    block: Block | None = None
    """The picture that the whole chunk belongs to, if any. Such a chunk needs its own decode call."""

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class Draft(NamedTuple):
    """An order to draft tokens after a request's chunk with this source, and verify them in the same step."""

    source: str
    most_tokens: int


@dataclass(slots=True)
class Plan:
    """Carry out the operations in order, then compute all the chunks as one batch."""

    operations: list[Operation]
    chunks: list[Chunk]
    shape: StepShape = _NO_STEP
    expected_s: float = 0.0
    drafts: dict[str, Draft] = field(default_factory=dict)
    over_target: bool = False
    """The step will exceed a running reply's pause target, because no shorter step is efficient."""

    @property
    def reads_ahead(self) -> bool:
        return bool(self.chunks) and self.chunks[0].request_id == NO_REQUEST


class Sampled(NamedTuple):
    """One request's new tokens in a step: the accepted draft, one sampled token, and any forced ones."""

    tokens: list[Token]
    drafted: int = 0
    accepted: int = 0
    failure: str = ""
    """Why the request failed, or empty."""


@dataclass(slots=True)
class Result:
    runner_s: float = 0.0
    """Time spent on the operations and the batch, without drafting or sampling."""
    sampled: dict[str, Sampled] = field(default_factory=dict)
    drafting_s: float = 0.0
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
    """What one step computed and produced for one request."""

    request_id: str
    slot: int
    phase: Literal["prefill", "decode"]
    rows: int
    computed_tokens: int
    """The request's total after the step."""
    tokens: list[Token]
    drafted: int
    accepted: int
    """A token that a grammar forced counts as both drafted and accepted."""


class Paused(NamedTuple):
    request_id: str


class Finished(NamedTuple):
    request_id: str
    reason: FinishReason


class Failed(NamedTuple):
    request_id: str
    cause: str


Change = Queued | Started | Advanced | Paused | Finished | Failed
