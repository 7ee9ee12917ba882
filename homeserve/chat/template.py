"""A model's chat template, with the repairs that make any conversation suit it."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from homeserve.chat.messages import Conversation, with_results_paired, without_markup
from homeserve.chat.probing import Probe
from homeserve.chat.repairs import repaired
from homeserve.chat.requests import EFFORTS, Message, Tool
from homeserve.chat.thinking import ANALYSIS_CHANNEL, THINK, thought_tags

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""For a model that comes with no template."""

# Put on a call's name, to find the call in the prompt. It survives any filter, and no client can guess it.
_BOOKMARK = secrets.token_hex(8)
_NUMBERED_BOOKMARK = re.compile(rf"{_BOOKMARK}(\d+)x")


class ChatTemplate:
    def __init__(self, source: str, token_names: Mapping[str, str]) -> None:
        """`token_names` has `bos_token` and `eos_token`. Raises if a plain chat does not render."""
        probe = Probe(source, token_names)
        self.source = source
        self.abilities = probe.abilities()
        self.syntax = self.abilities.syntax
        self.thought = (
            ANALYSIS_CHANNEL if self.syntax.has_headers else thought_tags(source, probe.thought_sample())
        )
        self.markers = (*self.syntax.tags, *(self.thought or THINK).markers)
        """What a reply's parser must see. Any other control token is hidden from it."""
        self.rewrites_turns = bool(self.thought) or not probe.keeps_turns(self.abilities)
        """The next prompt may show a turn otherwise than as it was read and written."""
        # A model with no template of its own may spell the borrowed one's end of turn as text.
        ends = ("<|im_end|>" if source == CHATML else "", self.thought.answer_closer if self.thought else "")
        self.turn_ends = tuple(filter(None, ends))
        self._renderer = probe.renderer
        self._turn_end = probe.turn_end()
        self._efforts = probe.efforts()
        self._opens_thought = bool(self.thought and self.thought.opened_by(probe.prompt))
        # Its own instructions tell the model to think, or its reply's header lets it choose to.
        self._always_thinks = bool(
            self.thought and (self.thought.opener in probe.prompt or self.thought.answer_opener)
        )

    def tidied(self, messages: Sequence[Message]) -> Conversation:
        """The conversation as `render` expects it."""
        tags = self.thought or THINK
        return with_results_paired(
            [
                without_markup(m, tags, self._opens_thought, self._turn_end) if m.role == "assistant" else m
                for m in messages
            ]
        )

    def effort_variables(self, effort: str) -> dict[str, str]:
        """Ask for the nearest effort that the template takes: the higher, if two are as near."""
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
        """Puts back what the model said before its calls, which the template would drop or misplace.

        As a turn of its own, that text would teach the model to announce a call and then stop.
        """
        *pieces, last = _NUMBERED_BOOKMARK.split(text)
        parts = []
        for before, number in zip(pieces[::2], pieces[1::2], strict=True):
            preamble = preambles.pop(int(number), None)  # A result may repeat the name.
            parts.append(self.syntax.with_preamble(before, preamble) if preamble else before)
        return "".join(parts) + last

    def lead_in(self, prompt: str, thinking: bool | None, begun: Message | None) -> tuple[str, bool]:
        """What to add to the rendered prompt, and whether the reply then starts inside a thought."""
        tags, begun = self.thought, begun or Message("assistant")
        if not tags:
            return begun.content, False
        lead_in, opened = "", tags.opened_by(prompt)
        # A model with no switch is handed a finished, empty thought.
        unswitchable = self._always_thinks and thinking is False
        if not tags.closed_by(prompt) and (opened or begun.reasoning or unswitchable):
            lead_in = ("" if opened else tags.opening()) + begun.reasoning
            if not begun.content and thinking is not False:
                return lead_in, True
            lead_in += tags.closing()
        return lead_in + (tags.answer_opener + begun.content if begun.content else ""), False
