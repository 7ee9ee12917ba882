"""The scheduler's state for one job."""

from dataclasses import dataclass, field

from homeserve.scheduler.plan import Chunk
from homeserve.values.jobs import Job
from homeserve.values.pictures import block_at, lag_at
from homeserve.values.status import Phase


@dataclass(eq=False, slots=True)
class Request:
    """A job and its progress. `owed`, the tokens known but not yet computed, is its remaining work.

    That one counter makes decoding, chunked prefill, a prefix hit and resuming the same case.
    """

    job: Job
    tokens: list[int]
    """The prompt, then the reply so far."""
    limit_tokens: int
    """The length at which the reply is cut off."""
    arrived_s: float
    served_s: float
    """When it was last part of a step."""
    status: Phase = "waiting"
    computed: int = 0
    """Tokens that are in the KV cache. While the request waits, those that it expects to find there."""
    slot: int = -1
    sequence: int = -1
    """Its llama.cpp sequence. This and `slot` are valid only while it is running."""
    first_token_s: float | None = None
    recomputes: int = 0
    """How often a pause has cost it its cache."""
    starved_recomputes: int = 0
    """How many of those recomputes began while a top-class request was waiting too."""
    checkpoints_due: set[int] = field(default_factory=set)

    @property
    def owed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def owed_in_one_chunk(self) -> int:
        """The most tokens that the next chunk may have: it ends at a checkpoint or a picture's edge."""
        edges = (edge for b in self.job.prompt.blocks for edge in (b.start, b.end) if edge > self.computed)
        return min((*self.checkpoints_due, next(edges, len(self.tokens)))) - self.computed

    @property
    def output_tokens(self) -> int:
        return len(self.tokens) - len(self.job.prompt.tokens)

    @property
    def running(self) -> bool:
        return self.status in ("prefill", "decode")

    @property
    def decoding(self) -> bool:
        return self.status == "decode"

    @property
    def alone(self) -> bool:
        return self.output_tokens < self.job.alone_until

    def chunk(self, tokens: int) -> Chunk:
        """A chunk of the next `tokens` tokens to compute."""
        start, end, blocks = self.computed, self.computed + tokens, self.job.prompt.blocks
        chunk = Chunk(self.job.id, self.sequence, start, self.tokens[start:end], int(end == len(self.tokens)))
        return chunk._replace(lag=lag_at(blocks, start), block=block_at(blocks, start)) if blocks else chunk
