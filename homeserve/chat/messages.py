"""Normalize a client's messages: strip raw model markup, and pair each tool result with its call."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, groupby

from homeserve.chat.events import ToolCall
from homeserve.chat.requests import Message
from homeserve.chat.thinking import ANALYSIS_CHANNEL, THINK, ThoughtTags

Conversation = list[Message]


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def opening_length(messages: Sequence[Message]) -> int:
    """How many system messages the conversation opens with."""
    return next((i for i, message in enumerate(messages) if message.role != "system"), len(messages))


def without_markup(answer: Message, tags: ThoughtTags, prompt_opens_thought: bool, turn_end: str) -> Message:
    """Strip a model's raw tags from an answer that a client sent back; move its thought to `reasoning`."""
    text, thought = answer.content, ""
    before, closed, _ = text.partition(tags.closer)
    if prompt_opens_thought and closed and not answer.reasoning and tags.opener not in before:
        text = tags.opener + text
    for each in (tags, THINK, ANALYSIS_CHANNEL):
        text = _without_start(text, each.after)
        if text.lstrip().startswith(opener := each.opener.lstrip()):
            thought, _, text = text.lstrip().removeprefix(opener).partition(each.closer)
            text = _without_start(text, each.after).lstrip()
        text = _without_start(text, each.answer_opener)
    for end in filter(None, (turn_end, tags.answer_closer)):
        if text.rstrip().endswith(end):
            text = text.rstrip().removesuffix(end)
    if text == answer.content:
        return answer
    thought = "" if thought.strip() in answer.reasoning else thought.strip()
    return replace(answer, reasoning=paragraphs(answer.reasoning, thought), content=text)


def _without_start(text: str, marker: str) -> str:
    marker = marker.strip()
    return text.lstrip().removeprefix(marker) if marker and text.lstrip().startswith(marker) else text


@dataclass(slots=True)
class _Exchange:
    call: ToolCall
    result: Message | None = None


class _OpenCalls:
    """Tool calls that await a result, indexed by id, by tool name and by order."""

    def __init__(self) -> None:
        self._by_id: dict[str, deque[_Exchange]] = {}
        self._recent: dict[str | None, deque[_Exchange]] = defaultdict(deque)  # by name, and all under None
        self._answered = False

    def add(self, client_ids: Sequence[str], exchanges: Sequence[_Exchange]) -> None:
        if self._answered:
            self.forget_recent()
        by_id: dict[str, deque[_Exchange]] = defaultdict(deque)
        for client_id, exchange in zip(client_ids, exchanges, strict=True):
            by_id[client_id].append(exchange)
            self._recent[exchange.call.name].append(exchange)
            self._recent[None].append(exchange)
        # Some apps number each turn's calls from 0, so the newest use of an id is the one that counts.
        self._by_id |= {client_id: found for client_id, found in by_id.items() if client_id}

    def forget_recent(self) -> None:
        """From now on, match a result to the calls so far only by id, not by name or order."""
        self._recent.clear()
        self._answered = False

    def answer(self, results: Conversation) -> Conversation:
        """Attach results to their calls, and return those that match no call."""
        self._answered = True
        results = [r for r in results if not _give(r, self._by_id.get(r.tool_call_id))]
        results = [r for r in results if not _give(r, self._recent.get(r.name))]
        return [r for r in results if not _give(r, self._recent.get(None))]


def _give(result: Message, waiting: deque[_Exchange] | None) -> bool:
    while waiting:
        if (exchange := waiting.popleft()).result is None:
            exchange.result = replace(result, tool_call_id=exchange.call.id, name=exchange.call.name)
            return True
    return False


def with_results_paired(messages: Conversation) -> Conversation:
    """Puts each tool result behind its call, in the calls' order, under the call's name and id.

    Results are matched by id, then by name, then by order. One whose call is not in the history is left
    with no id. Ids are replaced, since Mistral's templates insist on nine letters and digits.
    """
    turns: list[tuple[Message, list[_Exchange]]] = []
    open_calls, numbers = _OpenCalls(), count(1)
    for are_results, group in groupby(messages, key=lambda message: message.role == "tool"):
        if are_results:
            turns += [(replace(orphan, tool_call_id=""), []) for orphan in open_calls.answer(list(group))]
            continue
        for message in group:
            calls = tuple(replace(call, id=f"call{next(numbers):05x}") for call in message.tool_calls)
            exchanges = list(map(_Exchange, calls))
            if calls:
                open_calls.add([call.id for call in message.tool_calls], exchanges)
                # Only the model calls tools, whatever role a client has put on them.
                message = replace(message, role="assistant", tool_calls=calls)
            elif message.role == "user":
                open_calls.forget_recent()
            turns.append((message, exchanges))
    paired: Conversation = []
    for message, exchanges in turns:
        paired += [message, *(exchange.result for exchange in exchanges if exchange.result)]
    return paired
