"""The base models of each dialect's request bodies: one for any text request, and one for chats."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any

from pydantic import AliasChoices, Field, PlainValidator

from homeserve.api.dialect import ApiRequest, MakeFormatter
from homeserve.api.fields.constraints import FORMAT_PATHS, Format, read_format
from homeserve.api.fields.content import Reading
from homeserve.api.fields.sampling import LACKING_OPTIONS, SamplingFields
from homeserve.api.fields.thinking import BUDGET_PATHS, ThinkingFields, read_budget
from homeserve.api.fields.toolbox import Toolbox
from homeserve.api.fields.tools import Choice, Tools, read_choice
from homeserve.api.ignored import for_header, keys
from homeserve.api.routing import not_offered
from homeserve.chat.requests import ChatRequest, InfillRequest, Message, RawRequest, TextRequest

MAX_TOP_LOGPROBS = 20
UNDECLARED_KEYS = keys(*FORMAT_PATHS, *BUDGET_PATHS, *LACKING_OPTIONS)
"""The keys that are looked up in a body's `others`."""

ModelName = Annotated[str, Field(max_length=512)]


def _prompt(prompt: object) -> str | tuple[int, ...]:
    match prompt:
        case str(text) | [str(text)]:
            return text
        case [list(tokens)] | list(tokens) if all(type(token) is int for token in tokens):
            return tuple(tokens)
        case [str() | list(), _, *_]:
            raise not_offered("A batch of prompts", "Send one request for each.", param="prompt")
    raise ValueError("should be text or a list of token ids")


def _logprobs(wanted: object) -> int | None:
    """Parse `logprobs`, a boolean or a count, into the number of alternatives to report. None is off."""
    if isinstance(wanted, bool):
        return 0 if wanted else None
    if wanted in range(MAX_TOP_LOGPROBS + 1) and isinstance(wanted, int | float):
        return int(wanted)
    raise ValueError(f"should be true, false or a number from 0 to {MAX_TOP_LOGPROBS}")


RawPrompt = Annotated[str | tuple[int, ...], PlainValidator(_prompt)]


class TextFields(SamplingFields):
    also_read = UNDECLARED_KEYS

    model: ModelName = ""
    stream: bool = False
    truncate: bool | None = None
    logprobs: Annotated[int | None, PlainValidator(_logprobs)] = None
    top_logprobs: int = Field(
        0, ge=0, le=MAX_TOP_LOGPROBS, validation_alias=AliasChoices("top_logprobs", "n_probs")
    )

    @cached_property
    def reply_format(self) -> Format:
        return read_format(self.others)

    def stops(self) -> tuple[str, ...]:
        return self.stop

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | {"logprobs": self.top_logprobs or self.logprobs}

    def raw_request(self, prompt: str | tuple[int, ...], suffix: str = "") -> RawRequest:
        form = self.reply_format
        return RawRequest(prompt, suffix or None, form.schema, self.stops(), form.strict)

    @cached_property
    def thinking_tokens(self) -> int | None:
        return read_budget(self.others)

    def chat_only_fields(self) -> list[str]:
        """Name what the client has set that takes effect only with a chat template."""
        return [] if self.thinking_tokens is None else ["thinking budget"]

    def neutral(self, request: TextRequest | None, formatter: MakeFormatter) -> ApiRequest:
        ignored = self.ignored()
        if not isinstance(request, ChatRequest):
            ignored += self.chat_only_fields()
            # An editor's text is always cut to fit, and a raw prompt never is.
            if "truncate" in self.model_fields_set and self.truncate != isinstance(request, InfillRequest):
                ignored.append("truncate")
        return ApiRequest(
            request,
            self.model,
            self.sampling(),
            self.reply_tokens(),
            self.stream,
            formatter,
            truncate=self.truncate,
            ignored=for_header(ignored),
        )


class ChatFields(ThinkingFields, TextFields):
    tools: Tools = Field(default_factory=list)
    tool_choice: Annotated[Choice, PlainValidator(read_choice)] = Choice()
    parallel_tool_calls: bool = True

    @cached_property
    def reading(self) -> Reading:
        """What the messages are read with. They must be read before `chat_request` is called."""
        return Reading(Toolbox(self.tools, self.tool_choice))

    def ignored(self) -> list[str]:
        return [*self.reading.toolbox.ignored(), *super().ignored(), *self.reading.ignored]

    def chat_only_fields(self) -> list[str]:
        given = self.model_fields_set - TextFields.model_fields.keys()
        unused = (name for name in ChatFields.model_fields if name in given and getattr(self, name))
        return [*super().chat_only_fields(), *unused]

    def can_continue(self, messages: Sequence[Message]) -> bool:
        """Whether the last message is an assistant's text that the model could continue."""
        structured = self.reply_format.schema is not None or self.tool_choice.mode not in ("auto", "none")
        return any(last.role == "assistant" and not (last.tool_calls or structured) for last in messages[-1:])

    def chat_request(self, messages: Sequence[Message], *, continuing: bool = False) -> ChatRequest:
        thinking, effort = self.thinking_and_effort()
        return ChatRequest(
            messages=tuple(messages),
            tools=self.reading.toolbox.offer(messages),
            tool_choice=self.tool_choice.mode,
            parallel_tool_calls=self.parallel_tool_calls and not self.tool_choice.single,
            schema=self.reply_format.schema,
            strict=self.reply_format.strict,
            thinking=thinking,
            reasoning_effort=effort,
            thinking_tokens=self.thinking_tokens,
            budget_message=self.reasoning_budget_message,
            continue_final_message=continuing,
            template_variables=self.template_variables(),
            stop=self.stops(),
            reply_tokens=self.reply_tokens(),
        )
