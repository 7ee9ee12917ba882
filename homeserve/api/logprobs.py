"""Log probabilities, in the shape that OpenAI's chat and Ollama share."""

from collections.abc import Iterable
from dataclasses import dataclass

from homeserve.api.routing import Json
from homeserve.chat.events import Event, Text
from homeserve.values.jobs import Token

_IMPOSSIBLE = -9999.0  # JSON has no infinity, and this is what OpenAI sends


@dataclass(frozen=True, slots=True)
class ScoredText(Text):
    tokens: tuple[Token, ...]


def scored_tokens(events: Iterable[Event]) -> list[Token]:
    return [token for event in events if isinstance(event, ScoredText) for token in event.tokens]


def entries(events: Iterable[Event]) -> list[Json]:
    return [
        entry(token) | {"top_logprobs": list(map(entry, token.likeliest))} for token in scored_tokens(events)
    ]


def entry(token: Token) -> Json:
    return {
        "token": token.piece.decode(errors="replace"),
        "logprob": max(_IMPOSSIBLE, token.logprob or 0.0),
        "bytes": list(token.piece),
    }
