"""Refuses a prompt that does not fit the context, without first working through megabytes of it."""

from dataclasses import dataclass

from homeserve.chat.messages import Conversation
from homeserve.chat.vocabulary import Encoder
from homeserve.values.errors import context_exceeded

_SAMPLE_CHARS_PER_TOKEN = 16
_SHORTEST_SAMPLED_CHARS = 256 * 1024
# Some templates take time in the square of the number of messages.
_MOST_UNSAMPLED_MESSAGES = 512


@dataclass(frozen=True, slots=True)
class ContextLimit:
    tokens: int
    encoder: Encoder

    def check(self, prompt_tokens: int) -> None:
        if prompt_tokens >= self.tokens:
            raise context_exceeded(prompt_tokens, self.tokens)

    def check_sample(self, text: str, *, even_if_short: bool = False) -> None:
        """Refuses a long text whose first part alone is too much. The count given is then an estimate."""
        sample = text[: _SAMPLE_CHARS_PER_TOKEN * self.tokens]
        is_long = len(text) > max(_SHORTEST_SAMPLED_CHARS, 2 * len(sample))
        if (is_long or even_if_short) and (tokens := len(self.encoder.encode(sample))) > self.tokens:
            raise context_exceeded(tokens * len(text) // len(sample), self.tokens, "about ")

    def check_messages(self, messages: Conversation) -> None:
        """Before they are rendered. Thoughts do not count, since a template may leave them out."""
        texts = (f"{m.content} {[call.arguments for call in m.tool_calls] or ''}" for m in messages)
        self.check_sample("\n".join(texts), even_if_short=len(messages) > _MOST_UNSAMPLED_MESSAGES)
