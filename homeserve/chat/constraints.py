"""Constrained decoding: build the grammar for a JSON schema or a forced call, and the strict schemas."""

from collections.abc import Mapping, Sequence

from homeserve.chat.lark import Lark
from homeserve.chat.reply import ReplyFormat
from homeserve.chat.requests import Schema, Tool
from homeserve.chat.schemas import descendants
from homeserve.chat.schemas.enforceable import enforceable
from homeserve.chat.schemas.standard import standard, standard_arguments
from homeserve.chat.schemas.validation import unusable_schema, validator
from homeserve.chat.strict import StrictSchemas

# The grammar allows no more calls than this, since a model that is forced to call may never stop.
MAX_FORCED_CALLS = 8


def answer_schema(schema: Schema | None) -> Schema | None:
    """Convert a client's answer schema to the form that a grammar can enforce."""
    if schema is None:
        return None
    for path, part in descendants(schema):
        if part.get("enum") == []:
            raise unusable_schema("its `enum` is empty, so no value fits it", path)
    return enforceable(standard(schema))


def strict_schemas(answer: Schema | None, tools: Sequence[Tool] = ()) -> StrictSchemas | None:
    """Collect the schemas that the reply is validated against. A bad one is refused before generating."""
    by_tool = {tool.name: standard_arguments(tool.parameters) for tool in tools if tool.strict}
    for name, schema in by_tool.items():
        validator(schema, name)
    if answer is not None:
        validator(answer := standard(answer))
    return StrictSchemas(answer, by_tool) if by_tool or answer is not None else None


def reply_grammar(reply: ReplyFormat, special_tokens: Mapping[str, int], *, may_think: bool = False) -> str:
    """Build a grammar for a call to one of `reply.tools`, or an answer that follows `reply.schema`."""
    lark, syntax = Lark(special_tokens), reply.syntax
    opener = lark.markup(reply.thought.answer_opener if reply.thought else "")
    bodies = []
    if syntax and reply.tools:
        call = lark.either(syntax.call_grammar(lark, name, tool) for name, tool in reply.tools.items())
        calls = syntax.calls_grammar(lark, call, 1 if reply.single_call else MAX_FORCED_CALLS)
        bodies.append(calls if syntax.has_headers else f"{opener} {calls}")
    if reply.schema is not None:
        bodies.append(f"{opener} {lark.json(reply.schema)}")
    return lark.grammar(f"{_thought_grammar(lark, reply, may_think)} {lark.either(bodies)}")


def _thought_grammar(lark: Lark, reply: ReplyFormat, may_think: bool) -> str:
    tags = reply.thought
    if not tags or not (may_think or reply.in_thought):
        return ""
    gap = lark.markup(tags.after) if tags.after.strip() else r"/\n{1,2}/?"
    rest = f"{lark.through(tags.closer)} {gap}"
    return rest if reply.in_thought else f"({lark.markup(tags.opener)} {rest})?"
