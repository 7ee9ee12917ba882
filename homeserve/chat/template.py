"""A model's chat template: what it supports, and how to render any conversation with it."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from homeserve.chat.messages import Conversation, with_results_paired, without_markup
from homeserve.chat.probing import TemplateProbe
from homeserve.chat.repairs import repaired
from homeserve.chat.requests import EFFORTS, Message, Tool
from homeserve.chat.sandbox import RESERVED_VARIABLES
from homeserve.chat.thinking import ANALYSIS_CHANNEL, THINK, thought_tags

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""The fallback template, for a model that has none."""

# A random prefix for a call's name, to find the call in the rendered prompt. No client can guess it.
_BOOKMARK = secrets.token_hex(8)
_NUMBERED_BOOKMARK = re.compile(rf"{_BOOKMARK}(\d+)x")


class ChatTemplate:
    def __init__(self, source: str, token_names: Mapping[str, str]) -> None:
        """`token_names` has `bos_token` and `eos_token`. Raises if a plain chat does not render."""
        probe = TemplateProbe(source, token_names)
        self.source = source
        self.variables = frozenset(re.findall(r"\w+", source)) - RESERVED_VARIABLES
        """The words in the template, among which are all the variables that a request can set."""
        self.abilities = probe.abilities()
        self.syntax = self.abilities.syntax
        self.thought = (
            ANALYSIS_CHANNEL if self.syntax.has_headers else thought_tags(source, probe.thought_sample())
        )
        self.markers = (*self.syntax.tags, *(self.thought or THINK).markers)
        """The tags that the reply parser looks for. All other control tokens are dropped from replies."""
        self.rewrites_turns = bool(self.thought) or not probe.keeps_turns(self.abilities)
        """The next prompt may render a finished turn differently from the tokens that are cached for it."""
        # A model with no template of its own may spell the borrowed one's end of turn as text.
        ends = ("<|im_end|>" if source == CHATML else "", self.thought.answer_closer if self.thought else "")
        self.turn_ends = tuple(filter(None, ends))
        self._renderer = probe.renderer
        self._turn_end = probe.turn_end()
        self._efforts = probe.efforts()
        self._opens_thought = bool(self.thought and self.thought.opened_by(probe.prompt))
        # Thinking cannot be switched off: the prompt asks for it, or the model chooses it in its header.
        self._always_thinks = bool(
            self.thought and (self.thought.opener in probe.prompt or self.thought.answer_opener)
        )

    def normalized(self, messages: Sequence[Message]) -> Conversation:
        """Strip raw markup from answers and pair tool results with calls, as `render` requires."""
        tags = self.thought or THINK
        return with_results_paired(
            [
                without_markup(m, tags, self._opens_thought, self._turn_end) if m.role == "assistant" else m
                for m in messages
            ]
        )

    def effort_variables(self, effort: str) -> dict[str, str]:
        """The template variables for the supported effort nearest to `effort`, the higher on a tie."""
        wanted = EFFORTS.index(effort)
        nearest = min(reversed(self._efforts), key=lambda e: abs(EFFORTS.index(e) - wanted), default=None)
        return {"reasoning_effort": nearest} if nearest else {}

    def render(
        self,
        messages: Conversation,
        tools: Sequence[Tool],
        variables: Mapping[str, Any],
        *,
        generation_prompt: bool = True,
    ) -> str:
        messages, preambles = repaired(messages, tools, self.abilities), dict[int, str]()
        if not self.abilities.text_before_call:
            preambles = {i: m.content for i, m in enumerate(messages) if m.content and m.tool_calls}
            messages = [self._bookmarked(m, i) if i in preambles else m for i, m in enumerate(messages)]
        tools = tools if self.abilities.lists_tools else ()
        text = self._renderer.render(messages, tools, variables, generation_prompt)
        return self._with_preambles(text, preambles) if preambles else text

    def _bookmarked(self, message: Message, number: int) -> Message:
        first, *others = message.tool_calls
        first = replace(first, name=f"{_BOOKMARK}{number}x{first.name}")
        first = replace(first, id=self.syntax.call_id(first, 0))
        return replace(message, content="", tool_calls=(first, *others))

    def _with_preambles(self, text: str, preambles: dict[int, str]) -> str:
        """Reinsert the text that came before each tool call, which this template would drop or misplace.

        As a turn of its own, that text would teach the model to announce a call and then stop.
        """
        *pieces, last = _NUMBERED_BOOKMARK.split(text)
        parts = []
        for before, number in zip(pieces[::2], pieces[1::2], strict=True):
            preamble = preambles.pop(int(number), None)  # A result may repeat the name.
            parts.append(self.syntax.with_preamble(before, preamble) if preamble else before)
        return "".join(parts) + last

    def lead_in(self, prompt: str, thinking: bool | None, begun: Message | None) -> tuple[str, bool]:
        """Return the text that the reply is made to start with, and whether that leaves a thought open."""
        tags, begun = self.thought, begun or Message("assistant")
        if not tags:
            return begun.content, False
        lead_in, opened = "", tags.opened_by(prompt)
        # To turn thinking off without a switch, start the reply with an empty, closed thought.
        unswitchable = self._always_thinks and thinking is False
        if not tags.closed_by(prompt) and (opened or begun.reasoning or unswitchable):
            lead_in = ("" if opened else tags.opening()) + begun.reasoning
            if not begun.content and thinking is not False:
                return lead_in, True
            lead_in += tags.closing()
        return lead_in + (tags.answer_opener + begun.content if begun.content else ""), False
