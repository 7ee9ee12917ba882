"""The sum that everyone knows: layers × 2 × cached tokens × KV heads × head size × bytes per element."""

from dataclasses import dataclass

from homeserve.sizing.cache import BLOCK_BYTES, BLOCK_VALUES, values_bytes
from homeserve.sizing.shape import Shape
from homeserve.values.engine import EngineParams, KvType

_TYPICAL_PROMPT_TOKENS, _TYPICAL_REPLY_TOKENS = 4000, 1000


@dataclass(frozen=True, slots=True)
class CacheSum:
    layers: int
    tokens: int
    kv_heads: int
    head_size: int
    kv_type: KvType

    @property
    def element_bytes(self) -> float:
        return BLOCK_BYTES[self.kv_type] / BLOCK_VALUES

    @property
    def size_bytes(self) -> int:
        return values_bytes(self.layers * 2 * self.tokens * self.kv_heads * self.head_size, self.kv_type)


@dataclass(frozen=True, slots=True)
class TypicalCase:
    requests: int
    prompt_tokens: int
    reply_tokens: int
    cache_bytes: int
    """By the model's real layout, not by the sum."""

    @property
    def tokens(self) -> int:
        return self.requests * (self.prompt_tokens + self.reply_tokens)


def cache_sum(shape: Shape, params: EngineParams) -> CacheSum:
    return CacheSum(shape.layers, params.pool_tokens, shape.kv_heads, shape.head_size, params.kv_type)


def typical_case(shape: Shape, params: EngineParams) -> TypicalCase:
    """Every slot busy with an ordinary request; in a context too small for that, one of the same cut."""
    prompt, reply = _TYPICAL_PROMPT_TOKENS, _TYPICAL_REPLY_TOKENS
    if prompt + reply > params.context_tokens:
        prompt, reply = params.context_tokens // 2, params.context_tokens // 8
    each_bytes = shape.cache.conversation_bytes(prompt + reply, params.kv_type)
    return TypicalCase(params.slots, prompt, reply, params.slots * each_bytes)
