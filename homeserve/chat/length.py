"""Refuses a prompt that does not fit the context, without first working through megabytes of it."""

from dataclasses import dataclass

from homeserve.chat.messages import Conversation
from homeserve.chat.vocabulary import Encoder
from homeserve.values.errors import context_exceeded

_SAMPLE_CHARS_PER_TOKEN = 16
_SHORTEST_SAMPLED_CHARS = 256 * 1024
# Some templates take quadratic time in the number of messages.
_MOST_UNSAMPLED_MESSAGES = 512


@dataclass(frozen=True, slots=True)
class ContextLimit:
    """Refuses a prompt that exceeds the context, without first tokenizing megabytes of it."""

    tokens: int
    encoder: Encoder

    def check(self, prompt_tokens: int) -> None:
        if prompt_tokens >= self.tokens:
            raise context_exceeded(prompt_tokens, self.tokens)

    def check_sample(self, text: str, *, even_if_short: bool = False) -> None:
        """Refuse a long text whose start alone exceeds the context. The error's count is an estimate."""
        sample = text[: _SAMPLE_CHARS_PER_TOKEN * self.tokens]
        is_long = len(text) > max(_SHORTEST_SAMPLED_CHARS, 2 * len(sample))
        if (is_long or even_if_short) and (tokens := len(self.encoder.encode(sample))) > self.tokens:
            raise context_exceeded(tokens * len(text) // len(sample), self.tokens, "about ")

    def check_messages(self, messages: Conversation) -> None:
        """Do `check_sample` before rendering. Reasoning is not counted, since a template may leave it out."""
        texts = (f"{m.content} {[call.arguments for call in m.tool_calls] or ''}" for m in messages)
        self.check_sample("\n".join(texts), even_if_short=len(messages) > _MOST_UNSAMPLED_MESSAGES)
