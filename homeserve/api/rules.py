"""Put a person's `--rules` into their chats, and close the ways in which a request could get around them."""

from collections.abc import Iterator
from dataclasses import replace

from homeserve.access import Rules
from homeserve.chat.messages import opening_length
from homeserve.chat.requests import ChatRequest, Message, TextRequest
from homeserve.values.errors import RequestError


def confined(request: TextRequest, rules: Rules) -> TextRequest:
    """Take from a request every means of writing the system prompt or the start of the reply, or raise a 403.

    The client's system messages become the user's, so that they can neither displace a preset's prompt nor
    follow the rules with the same authority.
    """
    if not rules.prompt:
        return request
    if not isinstance(request, ChatRequest):
        raise _refusal("send a raw completion or fill in the middle", "Send a chat, or use another key.")
    if request.continue_final_message:
        raise _refusal("begin the model's reply for it", "End the chat with the user's message.")
    messages = tuple(replace(m, role="user") if m.role == "system" else m for m in request.messages)
    return replace(request, messages=messages, template_variables={}, budget_message="")


def overruled(request: TextRequest, rules: Rules) -> Iterator[str]:
    """Name the parts of a request that `confined` leaves without effect."""
    if rules.prompt and isinstance(request, ChatRequest):
        sent = {
            "system role": any(message.role == "system" for message in request.messages),
            "chat_template_kwargs": request.template_variables,
            "reasoning_budget_message": request.budget_message,
        }
        yield from (name for name, value in sent.items() if value)


def with_rules(request: TextRequest, rules: Rules) -> TextRequest:
    """Add the rules as the last of the opening system messages, which a long chat never loses."""
    if not (rules.prompt and isinstance(request, ChatRequest)):
        return request
    messages, opening = request.messages, opening_length(request.messages)
    return replace(
        request, messages=(*messages[:opening], Message("system", rules.prompt), *messages[opening:])
    )


def _refusal(deed: str, way_out: str) -> RequestError:
    return RequestError(f"This key has rules, so it may not {deed}. {way_out}", 403, "against_rules")
