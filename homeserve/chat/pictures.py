"""Replace a conversation's pictures with text, so that templates and truncation need no case for them.

A picture that the model can see becomes a marker that lists its tokens. Any other becomes a placeholder.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from homeserve.chat.requests import ChatRequest, Message
from homeserve.values.errors import RequestError
from homeserve.values.pictures import Block, Layout

PLACEHOLDER = "[A picture, which you cannot see]"
# Delimits a marker. It is a lone surrogate, and those are removed from clients' text, so none can be forged.
_EDGE = "\udb7e"
MARK = re.compile(f"{_EDGE}([0-9 +]+){_EDGE}")


def spelled(layout: Layout, first_row: int) -> str:
    """Write a picture's layout as a marker's text: token ids, and `first+count` for embedding rows."""
    return " ".join(f"{first_row + p.start}+{p.rows}" if isinstance(p, Block) else str(p) for p in layout)


def tokens_of(spelling: str) -> list[int]:
    """Read a marker's text back as tokens. Embedding row `n` is the token `~n`."""
    tokens: list[int] = []
    for first, _, rows in (word.partition("+") for word in spelling.split()):
        tokens += range(~int(first), ~int(first) - int(rows), -1) if rows else [int(first)]
    return tokens


def with_pictures(request: ChatRequest, change: Callable[[bytes], bytes | str]) -> ChatRequest:
    messages = (
        replace(message, images=tuple(change(i) if isinstance(i, bytes) else i for i in message.images))
        if message.images
        else message
        for message in request.messages
    )
    return replace(request, messages=tuple(messages))


def answered_message(messages: Sequence[Message]) -> Message | None:
    """The user message being answered, if any. Only its pictures can get a request refused.

    Apps resend earlier pictures with every turn, so refusing those would end the chat for good.
    """
    last = next((message for message in reversed(messages) if message.role != "system"), None)
    return last if last and last.role == "user" else None


def with_pictures_as_text(messages: list[Message]) -> list[Message]:
    return [_as_text(message) if message.images else message for message in messages]


def refuse_if_asked_about_a_picture(request: ChatRequest) -> None:
    if (answered := answered_message(request.messages)) and answered.images:
        raise RequestError(
            "This model cannot see pictures. Ask again in words, or use a model that can.",
            code="not_offered",
            param="messages",
        )


def _as_text(message: Message) -> Message:
    marks = (f"{_EDGE}{i}{_EDGE}" if isinstance(i, str) else f"{PLACEHOLDER}\n\n" for i in message.images)
    return replace(message, images=(), content=("".join(marks) + message.content).removesuffix("\n\n"))
