"""Find out what a chat template supports, by rendering sample conversations with it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from homeserve.chat.events import ToolCall
from homeserve.chat.messages import Conversation
from homeserve.chat.repairs import Abilities, repaired
from homeserve.chat.requests import EFFORTS, Message, Tool
from homeserve.chat.sandbox import Renderer, compile_template
from homeserve.chat.scanner import read_whole
from homeserve.chat.syntaxes import GENERIC, SYNTAXES
from homeserve.chat.syntaxes.base import ToolSyntax, WritableSyntax
from homeserve.chat.thinking import ThoughtSample, leading_tag
from homeserve.chat.vocabulary import common_length

_RULES, _NOTE = Message("system", "SampleRules"), Message("system", "SampleNote")
_QUESTION, _FOLLOW_UP = Message("user", "SampleQuestion"), Message("user", "SampleFollowUp")
_ANSWER, _LATER_ANSWER = Message("assistant", "SampleAnswer"), Message("assistant", "SampleAfterword")
_THOUGHT = "SampleThought"
_TOOL = Tool(
    "sample_tool",
    "SampleDescription",
    {"properties": {"room": {"type": "string", "description": "A room."}}, "required": ["room"]},
)


def _round(number: int, text: str = "") -> Conversation:
    call = ToolCall(_TOOL.name, {"room": f"SampleRoom{number}"}, f"call0000{number}")
    result = Message("tool", f"SampleResult{number}", tool_call_id=call.id, name=call.name)
    return [Message("assistant", text, tool_calls=(call,)), result]


class TemplateProbe:
    def __init__(self, source: str, token_names: Mapping[str, str]) -> None:
        """Compile the template and find the message format that it takes. Raises if a plain chat fails."""
        self._source = source
        self.renderer = plain = Renderer(compile_template(source), token_names)
        for in_parts, thought_always in ((False, False), (False, True), (True, False), (True, True)):
            self.renderer = replace(plain, content_in_parts=in_parts, thought_always=thought_always)
            if _shows(self._try([_QUESTION, _ANSWER, _FOLLOW_UP]), [_QUESTION, _ANSWER, _FOLLOW_UP]):
                break
        else:
            self.renderer = plain
        self.prompt = self.renderer.render([_QUESTION])
        if _QUESTION.content not in self.prompt:
            raise ValueError("it leaves the user's message out of the prompt")
        unprompted = self._try([_QUESTION], generation_prompt=False)
        self._reply_header = self.prompt[common_length(self.prompt, unprompted) :]

    def abilities(self) -> Abilities:
        """Test each capability in turn, with the repairs for those already found missing."""
        can = self._tool_abilities()
        ask, call = [_QUESTION], _round(1)
        narrated = [*ask, *_round(1, "SamplePreamble"), _ANSWER, _FOLLOW_UP]
        can = replace(can, text_before_call=self._renders(can, narrated[:3], narrated))
        ruled = ([_RULES, *ask], [_RULES, *ask, *call], [_RULES, *ask, _ANSWER, _FOLLOW_UP])
        can = replace(can, first_system=self._renders(can, *ruled))
        answered = ([*ask, _ANSWER], [*ask, *call, _ANSWER])
        unasked = ([_ANSWER, *ask], [_RULES, *call], [_RULES, _ANSWER, *ask])
        can = replace(
            can,
            repeated_users=self._replies_to(can, [*ask, _FOLLOW_UP]),
            start_without_user=self._renders(can, *unasked) and self._replies_to(can, [_RULES]),
            # In some templates the model's turn continues after a tool result, and only an answer ends it.
            user_after_result=self._replies_to(can, [*ask, *call], [*ask, *call, _FOLLOW_UP]),
            reply_after_answer=self._closes_last_answer() and self._replies_to(can, *answered),
        )
        noted = (
            [_RULES, *ask, _NOTE],
            [*ask, _ANSWER, _NOTE, _FOLLOW_UP],
            [_RULES, *ask, _ANSWER, _NOTE, _LATER_ANSWER, _FOLLOW_UP],
            *[[*ask, *call, _NOTE]] * can.user_after_result,
        )
        return replace(can, later_system=self._keeps_opening_beside_note() and self._replies_to(can, *noted))

    def thought_sample(self) -> ThoughtSample | None:
        """Render an answer with reasoning, to see the markup around it. None if the answer is left out."""
        turn = self._turn(replace(_ANSWER, reasoning=_THOUGHT))
        before, _, rest = turn.partition(_THOUGHT)
        between, answer, after = rest.partition(_ANSWER.content)
        switches = map(thinking_switches, (None, True, False))
        replies = tuple(_after_question(self._try([_QUESTION], variables=each)) for each in switches)
        plain = self._turn(_ANSWER).partition(_ANSWER.content)[0]
        return ThoughtSample(before, between, after, plain, replies) if answer else None

    def efforts(self) -> list[str]:
        """The reasoning efforts that the template accepts. Those above `high` count only if it names them."""
        rare = EFFORTS[EFFORTS.index("high") + 1 :]
        known = (e for e in EFFORTS if e not in rare or re.search(rf"""["']{e}["']""", self._source))
        thinking = thinking_switches(True)
        return [e for e in known if self._try([_QUESTION], variables=thinking | {"reasoning_effort": e})]

    def keeps_turns(self, can: Abilities) -> bool:
        """Whether a chat's next prompt begins with its last one."""
        asked = [_RULES, _QUESTION]
        return all(
            self._prompt(can, [*asked, _ANSWER, _FOLLOW_UP], tools).startswith(
                self._prompt(can, asked, tools)
            )
            for tools in ([], [_TOOL])
        )

    def turn_end(self) -> str:
        """The tag that follows an answer."""
        return leading_tag(self._turn(_ANSWER).partition(_ANSWER.content)[2])

    def _turn(self, answer: Message) -> str:
        text = self._try([_QUESTION, answer], variables=thinking_switches(True), generation_prompt=False)
        return _after_question(text)

    def _tool_abilities(self) -> Abilities:
        lists_tools = _TOOL.description in self._try([_QUESTION], [_TOOL])
        for syntax in SYNTAXES:
            if (lists_tools or isinstance(syntax, WritableSyntax)) and self._writes(syntax):
                return Abilities(syntax, lists_tools)
        # Some templates leave it to the app to write a call into the message, as the model wrote it.
        for syntax in SYNTAXES:
            hints = syntax.template_hints if isinstance(syntax, WritableSyntax) else ()
            if hints and all(hint in self._source for hint in hints):
                can = Abilities(syntax, lists_tools, writes_calls=False)
                return replace(can, shows_results=self._replies_to(can, [_QUESTION, *_round(1)]))
        return Abilities(GENERIC, lists_tools=False, writes_calls=False, shows_results=False)

    def _writes(self, syntax: ToolSyntax) -> bool:
        """Whether this syntax parses the template's calls. Two rounds, as some get only the first right."""
        first, second = [_QUESTION, *_round(1)], [_FOLLOW_UP, *_round(2)]
        messages = [*first, _ANSWER, *second]
        text = self._try(repaired(messages, (), Abilities(syntax)), [_TOOL])
        opener, read = syntax.section[0] or syntax.opener, partial(syntax.read, tools={_TOOL.name: {}})
        for question, turn, result in (first, second):
            written, found, _ = text.partition(question.content)[2].partition(result.content)
            if not found or syntax.signature not in written or opener not in written:
                return False
            events = read_whole(read, written[written.index(opener) :])
            if replace(turn.tool_calls[0], id="") not in events:
                return False
        return True

    def _renders(self, can: Abilities, *samples: Conversation, ending: str = "") -> bool:
        """Whether each sample renders with all its text in order and no tool listing lost or repeated."""
        for tools, messages in product(([], [_TOOL]), samples):
            text = self._prompt(can, messages, tools)
            listings = self._prompt(can, [_QUESTION], tools).count(_TOOL.description)
            if not (_shows(text, messages) and text.endswith(ending)):
                return False
            if text.count(_TOOL.description) != listings:
                return False
        return True

    def _replies_to(self, can: Abilities, *samples: Conversation) -> bool:
        """Whether the samples render, and also end with the header that opens the model's turn."""
        return bool(self._reply_header.strip()) and self._renders(can, *samples, ending=self._reply_header)

    def _closes_last_answer(self) -> bool:
        last, earlier = (self._try([_QUESTION, _ANSWER, *rest]) for rest in ([], [_FOLLOW_UP]))
        return len({leading_tag(text.partition(_ANSWER.content)[2]) for text in (last, earlier)}) == 1

    def _keeps_opening_beside_note(self) -> bool:
        """Some templates drop their default system text when they meet a system message anywhere."""
        opening = self.prompt.partition(_QUESTION.content)[0]
        return self._try([_QUESTION, _ANSWER, _NOTE, _FOLLOW_UP]).startswith(opening)

    def _prompt(self, can: Abilities, messages: Conversation, tools: Sequence[Tool]) -> str:
        return self._try(repaired(messages, tools, can), tools if can.lists_tools else ())

    def _try(
        self,
        messages: Conversation,
        tools: Sequence[Tool] = (),
        variables: Mapping[str, Any] | None = None,
        generation_prompt: bool = True,
    ) -> str:
        try:
            return self.renderer.render(messages, tools, variables, generation_prompt)
        except Exception:  # Any failure means that the template cannot render such a conversation.
            return ""


def thinking_switches(thinking: bool | None) -> dict[str, bool]:
    return {} if thinking is None else {"enable_thinking": thinking, "thinking": thinking}


def _after_question(text: str) -> str:
    return text.partition(_QUESTION.content)[2]


def _shows(text: str, messages: Conversation) -> bool:
    """Whether `text` contains each message's content and call arguments, in order."""
    for message in messages:
        for part in filter(None, [message.content, *(call.arguments["room"] for call in message.tool_calls)]):
            _, found, text = text.partition(part)
            if not found:
                return False
    return True
