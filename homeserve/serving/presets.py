"""A preset: a name that apps ask for, with its own prompt and sampling, over a model that it may share."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from homeserve.chat.messages import opening_length
from homeserve.chat.requests import ChatRequest, Message, TextRequest
from homeserve.config.settings import Settings
from homeserve.kinds.model import Model

Served = TypeVar("Served", bound=Model, covariant=True)


@dataclass(frozen=True, slots=True, eq=False)
class Preset(Generic[Served]):
    name: str
    settings: Settings
    """Its settings, with its Modelfile's beneath them. Read those of the engine from `model.settings`."""
    model: Served
    is_default: bool = False

    def applied_to(self, request: TextRequest, cleared: Collection[str] = ()) -> TextRequest:
        """Fill in what a request leaves out: the stop strings, and for a chat its opening.

        As in Ollama, `system` is used unless the chat opens with a system message, and `messages` always
        are. `cleared` is as in `ApiRequest`.
        """
        if not request.stop and "stop" not in cleared:
            request = replace(request, stop=self.settings.sampling.stop or ())
        if not isinstance(request, ChatRequest):
            return request
        sent, system = request.messages, self.settings.system
        opening = opening_length(sent)
        first = sent[:opening] or ((Message("system", system),) if system else ())
        examples = (Message(example.role, example.content) for example in self.settings.messages or ())
        reply_tokens = self.reply_tokens(request.reply_tokens, cleared)
        return replace(request, messages=(*first, *examples, *sent[opening:]), reply_tokens=reply_tokens)

    def reply_tokens(self, asked: int | None, cleared: Collection[str] = ()) -> int | None:
        """A reply's limit: the request's, or else `sampling.max_tokens`; at most `limits.reply_tokens`."""
        if asked is None and "max_tokens" not in cleared:
            asked = self.settings.sampling.max_tokens
        limits = (asked, self.settings.limits.reply_tokens)
        return min((limit for limit in limits if limit is not None), default=None)

    def dropped_of_sent(self, dropped_messages: int) -> int:
        """Count the client's own among the messages that a long chat lost. The examples are lost first."""
        examples = sum(example.role != "system" for example in self.settings.messages or ())
        return max(dropped_messages - examples, 0)
