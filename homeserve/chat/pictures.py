"""What becomes of a conversation's pictures, for a model that cannot see."""

from dataclasses import replace

from homeserve.chat.messages import Conversation, paragraphs
from homeserve.values.errors import RequestError

PLACEHOLDER = "[A picture, which you cannot see]"


def with_pictures_as_text(messages: Conversation) -> Conversation:
    """Only a picture in the message being answered is refused. Apps send the others back with every turn."""
    last = next((message for message in reversed(messages) if message.role != "system"), None)
    if last and last.role == "user" and last.images:
        raise RequestError(
            "This model cannot see pictures. Ask again in words, or use a model that can.",
            code="not_offered",
            param="messages",
        )
    return [
        replace(message, images=(), content=paragraphs(*[PLACEHOLDER] * len(message.images), message.content))
        if message.images
        else message
        for message in messages
    ]
