"""Reshapes a conversation into one that the model's template can render."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, groupby

from homeserve.chat.events import ToolCall
from homeserve.chat.requests import Message
from homeserve.chat.thinking import ThoughtTags

Conversation = list[Message]

_TOOL_INSTRUCTIONS = """\
You can call these tools:
{tools}

To call one, reply in exactly this form, once for each call:
<tool_call>
{{"name": "TOOL_NAME", "arguments": {{"PARAMETER": "VALUE"}}}}
</tool_call>
Its result will come back inside <tool_response> tags. If no tool is needed, just answer."""


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _as_tool_response(result: Message) -> str:
    return f"<tool_response>\n{result.content}\n</tool_response>"


def _merge_into_user_turns(messages: Conversation, guests: set[int]) -> Conversation:
    """Makes the messages at these positions part of the user's turn beside them, or a turn of their own."""
    merged: Conversation = []
    for index, message in enumerate(messages):
        if index in guests:
            message = Message("user", message.content)
        if guests & {index - 1, index} and merged and merged[-1].role == message.role == "user":
            message = Message("user", paragraphs(merged.pop().content, message.content))
        merged.append(message)
    return merged


def with_thoughts_apart(messages: Conversation, tags: ThoughtTags) -> Conversation:
    """Some clients send earlier reasoning back inside the answer. Templates expect it in its own field."""

    def split(message: Message) -> Message:
        text = message.content.lstrip()
        if message.role != "assistant" or not text.startswith(tags.opener):
            return message
        thought, _, answer = text.removeprefix(tags.opener).partition(tags.closer)
        return replace(message, reasoning=message.reasoning or thought.strip(), content=answer.lstrip())

    return [split(message) for message in messages]


def with_results_paired(messages: Conversation) -> Conversation:
    """Puts each tool result behind its call, in the calls' order, under the call's name and id.

    Results are matched by id, then by name, then by order. One whose call has been cut from the history
    becomes the user's text. Ids are replaced, since Mistral's templates insist on nine letters and digits.
    """
    paired: Conversation = []
    orphans, numbers = set(), count(1)
    calls: list[tuple[str, ToolCall]] = []  # of the latest message, each with the id that the client used
    for are_results, group in groupby(messages, key=lambda message: message.role == "tool"):
        if not are_results:
            for message in group:
                calls = [
                    (call.id, replace(call, id=f"call{next(numbers):05d}")) for call in message.tool_calls
                ]
                paired.append(replace(message, tool_calls=tuple(call for _, call in calls)))
            continue
        answers, left_over = _match(calls, list(group))
        paired += [
            Message("tool", answers[call.id].content, tool_call_id=call.id, name=call.name)
            for _, call in calls
            if call.id in answers
        ]
        for result in left_over:
            orphans.add(len(paired))
            paired.append(Message("user", f"Result of an earlier tool call: {result.content}"))
    return _merge_into_user_turns(paired, orphans)


def _match(
    calls: list[tuple[str, ToolCall]], results: Conversation
) -> tuple[dict[str, Message], Conversation]:
    answers: dict[str, Message] = {}
    for clue in ("id", "name", "order"):
        unmatched = []
        for result in results:
            for client_id, call in calls:
                by_id = bool(client_id) and client_id == result.tool_call_id
                fits = {"id": by_id, "name": call.name == result.name, "order": True}[clue]
                if fits and call.id not in answers:
                    answers[call.id] = result
                    break
            else:
                unmatched.append(result)
        results = unmatched
    return answers, results


def with_one_call_a_turn(messages: Conversation) -> Conversation:
    """Retells a turn of several calls as one call and its result after another."""
    results = {message.tool_call_id: message for message in messages if message.role == "tool"}
    retold: Conversation = []
    for message in messages:
        for index, call in enumerate(message.tool_calls):
            turn = message if index == 0 else Message("assistant")
            # gpt-oss has one place for whatever precedes a call, and refuses to be given two things for it.
            retold.append(replace(turn, tool_calls=(call,), content="" if turn.reasoning else turn.content))
            retold += [results[call.id]] if call.id in results else []
        if not message.tool_calls and message.role != "tool":
            retold.append(message)
    return retold


def with_tools_as_text(messages: Conversation, tools: Sequence[object]) -> Conversation:
    """The generic form, for a template that knows no tools: Hermes's syntax, written into the messages."""
    written: Conversation = []
    if tools:
        listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        instructions = Message("system", _TOOL_INSTRUCTIONS.format(tools=listing))
        position = next((i for i, message in enumerate(messages) if message.role != "system"), len(messages))
        messages = [*messages[:position], instructions, *messages[position:]]
    for message in messages:
        calls = [
            json.dumps({"name": call.name, "arguments": call.arguments}, ensure_ascii=False)
            for call in message.tool_calls
        ]
        parts = [_as_tool_response(message) if message.role == "tool" else message.content]
        parts += [f"<tool_call>\n{call}\n</tool_call>" for call in calls]
        written.append(replace(message, content="\n".join(filter(None, parts)), tool_calls=()))
    return _merge_into_user_turns(written, {i for i, message in enumerate(written) if message.role == "tool"})


def with_system_placed(messages: Conversation, *, first: bool, later: bool) -> Conversation:
    """Joins the opening system messages. Those that the template has no place for become the user's."""
    opening = next((i for i, message in enumerate(messages) if message.role != "system"), len(messages))
    if opening > 1:
        joined = Message("system", paragraphs(*(message.content for message in messages[:opening])))
        messages = [joined, *messages[opening:]]
    homeless = {
        index
        for index, message in enumerate(messages)
        if message.role == "system" and not (later if index else first)
    }
    return _merge_into_user_turns(messages, homeless)
