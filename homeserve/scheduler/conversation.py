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
    """The tokens whose state a sequence or the host store holds, and who may reuse them."""

    owner: str
    tokens: list[int]
    public_tokens: int
    stem_tokens: int
    """A prompt that shares at least this many tokens is this chat's next turn, and may overwrite the rest."""
    one_off: bool
    voice: bool
    blocks: tuple[Block, ...] = ()
    used_s: float = 0.0
    paused_request: str | None = None
    ended_request: str | None = None
    next_turn: NextTurn | None = None
    """The chat's expected next prompt, to be read ahead while the engine is idle."""
    guess: bool = False
    """This is a read-ahead copy of the conversation with the same `ended_request`, and is evicted first."""

    def worth(self, voice_bonus_s: float = 0.0) -> tuple[bool, bool, float]:
        """The sort key for eviction: the lowest goes first."""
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
