"""Reshape a conversation into one that a template can render, with no text lost.

No repair depends on later messages or moves text earlier. So a growing chat keeps its cached prefix.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from homeserve.chat.events import ToolCall
from homeserve.chat.messages import Conversation, opening_length, paragraphs
from homeserve.chat.requests import Message, Tool
from homeserve.chat.sandbox import function_json
from homeserve.chat.syntaxes import GENERIC
from homeserve.chat.syntaxes.base import ToolSyntax, WritableSyntax, to_json

_TOOL_INSTRUCTIONS = """\
You can call these tools:
{tools}

To call one, reply in exactly this form, once for each call:
{example}
{results}If no tool is needed, just answer."""
_RESULTS_COME_TAGGED = "Its result will come back inside <tool_response> tags. "
_EXAMPLE_CALL = ToolCall("TOOL_NAME", {"PARAMETER": "VALUE"})

_NO_RESULT = "No result: the call was interrupted."
_FIRST_USER_TURN = Message("user", "Begin.")
_LAST_USER_TURN = Message("user", "Continue.")
_CLOSING_ANSWER = Message("assistant", "Noted.")


@dataclass(frozen=True, slots=True)
class Abilities:
    """Which conversations a template renders correctly. `repaired` works around each that is False."""

    syntax: ToolSyntax = GENERIC
    lists_tools: bool = True
    writes_calls: bool = True
    shows_results: bool = True
    text_before_call: bool = True
    first_system: bool = True
    later_system: bool = True
    repeated_users: bool = True
    start_without_user: bool = True
    user_after_result: bool = True
    reply_after_answer: bool = True


def repaired(messages: Conversation, tools: Sequence[Tool], can: Abilities) -> Conversation:
    """Rewrite the messages to suit the template. Their tool results must already be paired with calls."""
    opening = opening_length(messages)
    system = [message.content for message in messages[:opening]]
    if tools and not can.lists_tools and isinstance(can.syntax, WritableSyntax):
        system.append(
            _TOOL_INSTRUCTIONS.format(
                tools="\n".join(to_json(function_json(tool)) for tool in tools),
                example=can.syntax.write([_EXAMPLE_CALL]),
                results="" if can.shows_results else _RESULTS_COME_TAGGED,
            )
        )
    head = [Message("system", paragraphs(*system))] if system else []
    return _in_turns([*head, *_with_calls_whole(messages[opening:], can)], can)


def _with_calls_whole(messages: Conversation, can: Abilities) -> Iterator[Message]:
    """Follow each call with a result, give both the id that the syntax needs, and drop empty messages."""
    results = {message.tool_call_id: message for message in messages if message.role == "tool"}
    for message in messages:
        if calls := message.tool_calls:
            rounds = [(call,) for call in calls] if can.syntax.one_call_a_turn else [calls]
            for index, round_calls in enumerate(rounds):
                named = [replace(c, id=can.syntax.call_id(c, n)) for n, c in enumerate(round_calls)]
                yield replace(Message("assistant") if index else message, tool_calls=tuple(named))
                for call, renamed in zip(round_calls, named, strict=True):
                    result = results.get(call.id) or Message("tool", _NO_RESULT, name=call.name)
                    yield replace(result, tool_call_id=renamed.id)
        elif message.role == "tool":
            if not message.tool_call_id:
                yield message
        elif message.role == "user" or message.content.strip():
            yield message


def _in_turns(messages: Conversation, can: Abilities) -> Conversation:
    """Merge and insert messages so that the roles come in an order that the template accepts."""
    turns: list[Conversation] = []
    borrowed_last = False
    for original in messages:
        last = turns[-1][0].role if turns else None
        after_open_round = last == "tool" and not (can.user_after_result and can.later_system)
        if original.role == "system" and after_open_round:
            # Append it to the result. As a user message it would start a turn, and templates drop old
            # thoughts.
            turns[-1].append(original)
            continue
        message = _with_usable_role(original, can, is_first=not turns)
        borrowed = message.role != original.role
        joins_user = borrowed or borrowed_last or not can.repeated_users
        borrowed_last = borrowed
        if message.role == last and (last in ("assistant", "system") or (last == "user" and joins_user)):
            turns[-1].append(message)
            continue
        if message.role == "user" and last == "tool" and not can.user_after_result:
            turns.append([_CLOSING_ANSWER])
        turns.append([message])

    joined = [_with_calls_as_text(_joined(turn), can) for turn in turns]
    opening = opening_length(joined)
    if not joined[opening:] or joined[opening].role != "user":
        joined[opening:opening] = [] if can.start_without_user and joined else [_FIRST_USER_TURN]
    if joined[-1].role == "assistant" and not can.reply_after_answer:
        joined.append(_LAST_USER_TURN)
    return joined


def _with_usable_role(message: Message, can: Abilities, *, is_first: bool) -> Message:
    """Turn a system or tool message that the template cannot render here into a user message."""
    if message.role == "system" and not (can.first_system if is_first else can.later_system):
        return replace(message, role="user")
    if message.role == "tool" and not message.tool_call_id:
        call = f"call to {message.name}" if message.name else "tool call"
        return replace(message, role="user", content=f"Result of an earlier {call}: {message.content}")
    if message.role == "tool" and not can.shows_results:
        return replace(message, role="user", content=f"<tool_response>\n{message.content}\n</tool_response>")
    return message


def _joined(turn: Conversation) -> Message:
    if len(turn) == 1:
        return turn[0]
    return replace(
        turn[0],
        content=paragraphs(*(message.content for message in turn)),
        reasoning=paragraphs(*(message.reasoning for message in turn)),
        tool_calls=turn[-1].tool_calls,
    )


def _with_calls_as_text(message: Message, can: Abilities) -> Message:
    if can.writes_calls or not message.tool_calls or not isinstance(can.syntax, WritableSyntax):
        return message
    text = "\n".join(filter(None, (message.content, can.syntax.write(message.tool_calls))))
    return replace(message, content=text, tool_calls=())
