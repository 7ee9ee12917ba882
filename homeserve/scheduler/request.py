"""A job, as the scheduler tracks it."""

from dataclasses import dataclass, field

from homeserve.scheduler.plan import Chunk
from homeserve.values.jobs import Job
from homeserve.values.pictures import block_at, lag_at
from homeserve.values.status import Phase


@dataclass(eq=False, slots=True)
class Request:
    """Tokens known minus tokens computed is the work owed.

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
    """While it waits, this is only what it expects to find in the cache."""
    slot: int = -1
    sequence: int = -1
    """With `slot`, valid while it is running."""
    first_token_s: float | None = None
    recomputes: int = 0
    """How often a pause has cost it its cache."""
    starved_recomputes: int = 0
    """How many of those it began while the most urgent class was itself waiting, as it is in a flood."""
    checkpoints_due: set[int] = field(default_factory=set)

    @property
    def owed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def owed_in_one_chunk(self) -> int:
        """A chunk ends at a checkpoint, and at either edge of a picture."""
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
        """The next so many of those it owes."""
        start, end, blocks = self.computed, self.computed + tokens, self.job.prompt.blocks
        chunk = Chunk(self.job.id, self.sequence, start, self.tokens[start:end], int(end == len(self.tokens)))
        return chunk._replace(lag=lag_at(blocks, start), block=block_at(blocks, start)) if blocks else chunk
