"""Conversations as untidy as apps send them, and what must hold of their prompts on any template."""

import random
import re
from dataclasses import replace
from itertools import count

from homeserve.chat.events import ToolCall
from homeserve.chat.requests import ChatRequest, Message, Tool
from homeserve.values.errors import RequestError

NOTE = Tool(
    "note",
    "Keeps a memo.",
    {"properties": {"text": {"type": "string", "description": "The memo."}}, "required": ["text"]},
)
_MARK = re.compile(r"Zq\d+x")
_KINDS = ["user"] * 4 + ["answer"] * 3 + ["calls"] * 3 + ["system", "system", "orphan", "blank"]


def history(seed):
    """Any order of roles. Each text that the model must see is a mark of its own."""
    rng, numbers, messages = random.Random(seed), count(1), []

    def mark():
        return f"Zq{next(numbers)}x"

    def thought():
        return rng.choice(["", "Let me see."])

    for kind in rng.choices(_KINDS, k=rng.randint(1, 8)):
        if kind in ("user", "system"):
            messages.append(Message(kind, mark()))
        elif kind == "answer":
            messages.append(Message("assistant", rng.choice(["", "<think>Hm.</think>"]) + mark(), thought()))
        elif kind == "orphan":
            messages.append(Message("tool", mark(), tool_call_id="gone"))
        elif kind == "blank":
            messages.append(Message(rng.choice(["system", "user", "assistant", "tool"])))
        else:
            ids = [rng.choice(["", f"id{next(numbers)}"]) for _ in range(rng.randint(1, 3))]
            calls = tuple(ToolCall(NOTE.name, {"text": mark()}, each) for each in ids)
            messages.append(Message("assistant", rng.choice(["", mark()]), thought(), calls))
            messages += [Message("tool", mark(), tool_call_id=each) for each in ids if rng.random() < 0.8]
    return ChatRequest(tuple(messages), rng.choice([(NOTE,), (NOTE,), ()]))


def tool_round(number):
    call = ToolCall(NOTE.name, {"text": f"Zq{number}x"}, f"id{number}")
    return Message("assistant", tool_calls=(call,)), Message("tool", f"Zq{number + 1}x", tool_call_id=call.id)


class Judge:
    """Judges a template's prompts by their text alone, knowing nothing of how they were repaired."""

    def __init__(self, model, source):
        self._model = model
        self.prompter = model.prompter(source)
        ask = Message("user", "Zq0x")
        # How a prompt ends after a question and after a result, when the history is beyond reproach.
        prompts = [
            self.prompt(ChatRequest(messages, tools))
            for messages in ((ask,), (ask, *tool_round(1)))
            for tools in ((), (NOTE,))
        ]
        unprompted = model.template(source).render([ask], (), {}, generation_prompt=False)
        header = model.template(source).render([ask], (), {}).removeprefix(unprompted)
        self._endings = tuple(filter(str.strip, (header, *map(_ending, prompts))))

    def prompt(self, request):
        return self._model.text(self.prompter.prepare(request).prompt.tokens)

    def fault(self, request):
        """What is wrong with this conversation's prompt, or None."""
        try:
            prompt = self.prompt(request)
        except RequestError as error:
            return f"refused: {error.message}"
        marks = _MARK.findall(repr(request.messages))
        if any(prompt.count(mark) != 1 for mark in marks):
            return "a text is lost or repeated"
        spoken = [mark for m in request.messages if m.role != "tool" for mark in _MARK.findall(m.content)]
        if sorted(spoken, key=prompt.index) != spoken:
            return "texts are out of order"
        if request.tools and NOTE.description not in prompt:
            return "the tools are lost"
        if not prompt.endswith(self._endings):
            return "the prompt ends outside the model's turn"
        return None if self._is_extended(request) else "an agent's next step changes the earlier prompt"

    def _is_extended(self, request):
        """An agent's call, its result and a note must leave the prompt as it was, up to its last text."""
        first = replace(request, messages=(*request.messages, Message("user", "Zq900x"), *tool_round(901)))
        later = (*tool_round(903), Message("system", "Zq905x"))
        head = self.prompt(first).partition("Zq902x")[0]
        return self.prompt(replace(first, messages=first.messages + later)).startswith(head)


def _ending(prompt):
    """The last characters after the last mark, and after any id that follows it."""
    return re.sub(r"(?s)^.*\d", "", _MARK.split(prompt)[-1]).lstrip()[-24:]
