"""Tokens whose state is kept somewhere, and who may use them."""

from dataclasses import dataclass

from homeserve.scheduler.request import Request
from homeserve.values.jobs import NextTurn
from homeserve.values.pictures import Block

_BLOCK_TOKENS = 64


def common_prefix(one: list[int], other: list[int], limit: int) -> int:
    limit, length = min(limit, len(one), len(other)), 0
    while length < limit and one[length : length + _BLOCK_TOKENS] == other[length : length + _BLOCK_TOKENS]:
        length += _BLOCK_TOKENS
    while length < limit and one[length] == other[length]:
        length += 1
    return min(length, limit)


@dataclass(eq=False, slots=True)
class Conversation:
    owner: str
    tokens: list[int]
    public_tokens: int
    stem_tokens: int
    """A prompt that keeps this many of the tokens is the next turn, and replaces the rest."""
    one_off: bool
    voice: bool
    blocks: tuple[Block, ...] = ()
    used_s: float = 0.0
    paused_request: str | None = None
    ended_request: str | None = None
    next_turn: NextTurn | None = None
    """What it should hold instead, and will once the engine has been idle for long enough."""
    guess: bool = False
    """It was read ahead beside the conversation with the same `ended_request`, and is the first to go."""

    def worth(self, voice_bonus_s: float = 0.0) -> tuple[bool, bool, float]:
        """The least worthy is evicted first."""
        return self.paused_request is not None, not self.one_off, self.used_s + self.voice * voice_bonus_s

    def matching(self, request: Request, held_tokens: int) -> int:
        """How many of its first `held_tokens` the request may reuse. The last token is always computed."""
        limit = min(held_tokens, len(request.tokens) - 1)
        if request.job.owner.id != self.owner:
            limit = min(limit, self.public_tokens, request.job.prompt.public_tokens)
        return common_prefix(self.tokens, request.tokens, limit)

    def superseded_by(self, request: Request, kept_tokens: int) -> bool:
        if self.paused_request:
            return self.paused_request == request.job.id
        return request.job.owner.id == self.owner and kept_tokens >= self.stem_tokens
