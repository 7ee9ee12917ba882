"""From a request to its tokens, its grammar and the format of its reply."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from homeserve.chat import messages as repairs
from homeserve.chat import schemas
from homeserve.chat.constraints import reply_grammar
from homeserve.chat.infill import InfillPrompter
from homeserve.chat.messages import Conversation
from homeserve.chat.pictures import with_pictures_as_text
from homeserve.chat.reply import Prepared, ReplyFormat
from homeserve.chat.requests import (
    ChatRequest,
    InfillRequest,
    Message,
    NamedTool,
    RawRequest,
    TextRequest,
    Tool,
)
from homeserve.chat.sandbox import TemplateRefusal
from homeserve.chat.stops import checked_stops
from homeserve.chat.syntaxes.base import ToolSyntax
from homeserve.chat.syntaxes.hermes import Hermes
from homeserve.chat.template import CHATML, ChatTemplate
from homeserve.chat.thinking import THINK
from homeserve.chat.vocabulary import Encoder, Vocabulary, map_strings, valid_unicode
from homeserve.values.errors import RequestError, context_exceeded
from homeserve.values.jobs import Prompt

_GENERIC = Hermes()
_PLACEHOLDER = "\ue000"
# Beyond this, or beyond 16 characters for each token of context, a prompt is sampled before it is tokenized.
_SAMPLE_CHARS = 128 * 1024
# Two texts may part in the middle of a token, so their endings are compared from this far back.
_OVERLAP_CHARS = 128


@dataclass(frozen=True, slots=True)
class _Draft:
    """A conversation, sealed, with all that rendering it takes."""

    template: ChatTemplate
    messages: Conversation
    tools: Sequence[Tool]
    variables: dict[str, Any]

    def render(self, *, generation_prompt: bool = True) -> str:
        return self.template.render(self.messages, self.tools, self.variables, generation_prompt)


class Prompter:
    def __init__(
        self,
        vocabulary: Vocabulary,
        context_tokens: int,
        template: ChatTemplate,
        tool_template: ChatTemplate | None = None,
    ) -> None:
        """Some models ship a second template for conversations with tools."""
        self._vocabulary = vocabulary
        self._context_tokens = context_tokens
        self._template = template
        self._tool_template = tool_template or template
        syntax = self._tool_template.syntax or _GENERIC
        thought = template.thought or THINK
        markers = (syntax.opener, *syntax.markers, thought.opener, thought.closer, thought.after)
        self._encoder = Encoder(vocabulary, (template.source, self._tool_template.source, *markers))
        self._infill = InfillPrompter(vocabulary, self._encoder)
        self._encode_opening = lru_cache(maxsize=8)(self._encoder.encode_prompt)
        self._hidden = frozenset(
            text.encode() for text in vocabulary.control if not any(text in marker for marker in markers)
        )

    def prepare(self, request: TextRequest) -> Prepared:
        request = map_strings(request, valid_unicode)
        if isinstance(request, InfillRequest):
            return self._prepare_infill(request)
        return self._prepare_chat(request) if isinstance(request, ChatRequest) else self._prepare_raw(request)

    def count(self, request: ChatRequest) -> int:
        """The tokens of the whole conversation, whether or not it fits."""
        unlimited = copy(self)
        unlimited._context_tokens = sys.maxsize
        return len(unlimited.prepare(request).prompt.tokens)

    def _prepare_infill(self, request: InfillRequest) -> Prepared:
        reply_tokens = min(request.reply_tokens or self._context_tokens, self._context_tokens // 4)
        tokens, cut = self._infill.cut_to_fit(request, self._context_tokens - reply_tokens)
        prompt = Prompt(tuple(tokens), public_tokens=int(tokens[0] == self._vocabulary.bos))
        reply = ReplyFormat(checked_stops(request.stop), least_indent=request.least_indent)
        return Prepared(prompt, reply_format=reply, truncated=cut)

    def _prepare_raw(self, request: RawRequest) -> Prepared:
        bos = self._vocabulary.bos
        if not isinstance(request.prompt, str):
            tokens = self._given_tokens(request.prompt)
        elif request.suffix or (request.suffix is not None and self._vocabulary.fill_in_middle):
            self._check_estimated_length(request.prompt + request.suffix)
            tokens = self._infill.whole(request.prompt, request.suffix)
        else:
            self._check_estimated_length(request.prompt)
            tokens = self._encoder.encode_prompt(request.prompt)
        if not tokens:
            if bos is None:
                raise RequestError("The prompt is empty. Send some text.", param="prompt")
            tokens = [bos]
        self._check_length(len(tokens))
        reply = ReplyFormat(checked_stops(request.stop))
        grammar = None
        if request.schema is not None:
            grammar = reply_grammar(reply, request.schema, self._vocabulary.tags())
        return Prepared(Prompt(tuple(tokens), public_tokens=int(tokens[0] == bos)), grammar, reply)

    def _given_tokens(self, tokens: Sequence[int]) -> list[int]:
        size = self._vocabulary.size
        if (bad := next((token for token in tokens if not 0 <= token < size), None)) is not None:
            raise RequestError(f"There is no token {bad}: ids run from 0 to {size - 1:,}.", param="prompt")
        return self._encoder.with_one_bos(list(tokens))

    def _prepare_chat(self, request: ChatRequest) -> Prepared:
        tools = _offered_tools(request)
        template = self._tool_template if tools else self._template
        thinking = False if request.thinking is None and request.structured else request.thinking
        switches = {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}
        messages = repairs.with_thoughts_apart(
            with_pictures_as_text(list(request.messages)), template.thought or THINK
        )
        messages = self._encoder.seal(repairs.with_results_paired(messages))
        begun = _take_begun_reply(request, messages)
        effort = {"reasoning_effort": request.reasoning_effort} if request.reasoning_effort else {}
        variables = self._encoder.seal(request.template_variables | effort) | switches

        draft, text = _rendered(_Draft(template, messages, self._encoder.seal(tools), variables))
        syntax = template.syntax or _GENERIC
        lead_in, opening = _lead_in(template, syntax, text, thinking, begun)
        self._check_estimated_length(text + lead_in)
        tokens = self._encoder.encode_prompt(text + lead_in)
        self._check_length(len(tokens))

        callable_tools = {
            tool.name: schemas.arguments_schema(tool.parameters)
            for tool in tools
            if not isinstance(request.tool_choice, NamedTool) or tool.name == request.tool_choice.name
        }
        reply = ReplyFormat(
            stop=checked_stops(request.stop),
            # A model with no template of its own may spell the borrowed one's end of turn as text.
            turn_ends=("<|im_end|>",) * (template.source == CHATML),
            thought=template.thought or THINK,
            syntax=syntax,
            tools=callable_tools,
            single_call=_wants_single_call(request, template),
            forced=request.forces_call,
            opening=opening,
            hidden=self._hidden,
        )
        grammar = None
        if request.structured:
            schema = None if request.forces_call else request.schema
            may_think = bool(thinking and template.thought and not template.thought.closed_by(text))
            grammar = reply_grammar(reply, schema, self._vocabulary.tags(), may_think=may_think)
        prompt = Prompt(
            tuple(tokens),
            public_tokens=self._public_tokens(replace(draft, variables=switches), tokens),
            branch_points=self._branch_points(draft, text + lead_in, tokens),
        )
        return Prepared(prompt, grammar, reply)

    def _public_tokens(self, draft: _Draft, tokens: list[int]) -> int:
        """What this prompt shares with a sample that holds nothing of any client's."""
        sample = [Message("user", _PLACEHOLDER)]
        if draft.messages[0].role == "system":
            sample.insert(0, Message("system", _PLACEHOLDER))
        with suppress(Exception):
            opening = replace(draft, messages=sample, tools=()).render().partition(_PLACEHOLDER)[0]
            return _shared_length(self._encode_opening(opening), tokens)
        return 0

    def _branch_points(self, draft: _Draft, text: str, tokens: list[int]) -> tuple[int, ...]:
        """These only save work later, so a template that refuses the variants simply has none."""
        points = set()
        system = [message for message in draft.messages[:1] if message.role == "system"]
        if system or draft.tools:
            with suppress(Exception):
                other = replace(draft, messages=[*system, Message("user", _PLACEHOLDER)]).render()
                head = text[: _shared_length(text, other)]
                points.add(_shared_length(self._encoder.encode_prompt(head), tokens))
        with suppress(Exception):
            other = draft.render(generation_prompt=False)
            start = max(0, _shared_length(text, other) - _OVERLAP_CHARS)
            ours, theirs = self._encoder.encode(text[start:]), self._encoder.encode(other[start:])
            points.add(len(tokens) - len(ours) + _shared_length(ours, theirs))
        return tuple(sorted(point for point in points if 0 < point < len(tokens)))

    def _check_estimated_length(self, text: str) -> None:
        """Counting megabytes exactly would take seconds, only to say no."""
        sample_chars = max(_SAMPLE_CHARS, 16 * self._context_tokens)
        if len(text) > 2 * sample_chars:
            sampled = len(self._encoder.encode(text[:sample_chars]))
            if sampled > self._context_tokens:
                self._check_length(sampled * len(text) // sample_chars, "about ")

    def _check_length(self, length_tokens: int, qualifier: str = "") -> None:
        if length_tokens >= self._context_tokens:
            raise context_exceeded(length_tokens, self._context_tokens, qualifier)


def _shared_length(ours: Sequence[object], theirs: Sequence[object]) -> int:
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(ours), len(theirs)))


def _offered_tools(request: ChatRequest) -> tuple[Tool, ...]:
    choice = request.tool_choice
    if isinstance(choice, NamedTool) and all(tool.name != choice.name for tool in request.tools):
        raise RequestError(
            f"`tool_choice` names {choice.name!r}, which is not in `tools`.", param="tool_choice"
        )
    if choice == "required" and not request.tools:
        raise RequestError("`tool_choice` requires a call, but `tools` is empty.", param="tool_choice")
    return () if choice == "none" else request.tools


def _wants_single_call(request: ChatRequest, template: ChatTemplate) -> bool:
    # A model that was never taught to call tools, once made to, does not know that it may stop.
    untaught = request.forces_call and not template.syntax
    return untaught or isinstance(request.tool_choice, NamedTool) or not request.parallel_tool_calls


def _take_begun_reply(request: ChatRequest, messages: Conversation) -> Message | None:
    """Removes and returns the reply that the model is to carry on with."""
    begun = None
    if request.continue_final_message and messages:
        if messages[-1].role != "assistant" or messages[-1].tool_calls or request.structured:
            raise RequestError(
                "Only an assistant's text can be continued, and not with a schema or a forced tool call. "
                "Leave out `continue_final_message`.",
                param="continue_final_message",
            )
        begun = messages.pop()
    if not messages:
        raise RequestError("There is no message to answer. Send at least one.", param="messages")
    return begun


def _rendered(draft: _Draft) -> tuple[_Draft, str]:
    try:
        return draft, draft.render()
    except TemplateRefusal as refusal:
        problem = f"refuses this conversation: {refusal}"
    except Exception as error:
        # Templates trip over schemas that their authors never met.
        with suppress(Exception):
            tools = [replace(tool, parameters=schemas.outline(tool.parameters)) for tool in draft.tools]
            draft = replace(draft, tools=tools)
            return draft, draft.render()
        problem = f"fails on this conversation: {type(error).__name__}: {error}"
    raise RequestError(
        valid_unicode(f"The model's chat template {problem[:500].rstrip('.')}. ")
        + "Change the messages, or set `chat_template` to another template.",
        code="template_error",
        param="messages",
    )


def _lead_in(
    template: ChatTemplate, syntax: ToolSyntax, text: str, thinking: bool | None, begun: Message | None
) -> tuple[str, str]:
    """What to add to the rendered prompt, and the markers that the reply's parser must take as read."""
    tags = template.thought
    opened = bool(tags and tags.opened_by(text))
    thought, answer = (begun.reasoning, begun.content) if begun else ("", "")
    lead_in = ""
    if tags and not tags.closed_by(text):
        # gpt-oss and models told to think have no switch: they are handed a finished, empty thought.
        insists = template.asks_for_thought or bool(syntax.answer_opener)
        if opened or thought or (insists and thinking is False):
            lead_in = ("" if opened else tags.opening()) + thought
            if not answer and thinking is not False:
                return lead_in, tags.opener
            lead_in += tags.closing()
    if answer:
        return lead_in + syntax.answer_opener + answer, syntax.answer_opener
    return lead_in, ""
