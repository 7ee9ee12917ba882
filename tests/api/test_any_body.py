"""Whatever a body holds, it is read or refused: no dialect ever fails on it."""

import pickle
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from homeserve.api.anthropic import requests as anthropic
from homeserve.api.llama import requests as llama
from homeserve.api.ollama import requests as ollama
from homeserve.api.openai import requests as openai
from homeserve.api.responses import requests as responses
from homeserve.chat.requests import Message
from homeserve.values.errors import RequestError

HELLO = [{"role": "user", "content": "Hello"}]


BODIES = {
    openai.chat: openai.ChatFields,
    openai.completion: openai.CompletionFields,
    ollama.chat: ollama.ChatFields,
    ollama.generate: ollama.GenerateFields,
    responses.response: responses.ResponseFields,
    anthropic.message: anthropic.MessageFields,
    llama.infill: llama.InfillFields,
    llama.completion: llama.CompletionFields,
}
UNDECLARED = ["response_format", "format", "text", "json_schema", "structured_outputs", "n", "modalities"]
FIELD_NAMES = sorted({*UNDECLARED, *(name for body in BODIES.values() for name in body.model_fields)})
WORDS = (
    "type text role content function name schema tool_calls tools source data image_url call_id output user"
)
WORDS += " tool assistant json_schema image tool_use tool_result thinking reasoning namespace custom format"
words = st.sampled_from(WORDS.split())
anything = st.recursive(
    st.none() | st.booleans() | st.integers() | words | st.sampled_from(["", "{", 0.5]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(words, inner, max_size=3),
    max_leaves=6,
)
parts = st.builds(
    lambda kind, rest: rest | {"type": kind}, words, st.dictionaries(words, anything, max_size=2)
)


def read_or_refuse(**fields):
    usual = {"messages": HELLO, "input": "a", "prompt": "a", "input_prefix": "", "input_suffix": ""}
    for dialect in BODIES:
        with suppress(RequestError):
            asked = dialect(
                {**usual, **({"prompt": None} if dialect is responses.response else {}), **fields}
            )
            # A large body is read in a child.
            assert pickle.loads(pickle.dumps(asked)).request == asked.request
            assert asked.formatter("id", "model").keep_alive()


@settings(max_examples=300)
@given(st.sampled_from(FIELD_NAMES), anything | parts | st.lists(parts, max_size=2))
def test_any_value_in_any_field_is_read_or_refused(name, value):
    read_or_refuse(**{name: value})


@settings(max_examples=200)
@given(words, anything | parts | st.lists(parts, max_size=2))
def test_no_earlier_content_gets_a_chat_refused(role, content):
    messages = [{"role": role, "content": content}, *HELLO]
    for dialect in (openai.chat, ollama.chat, anthropic.message, responses.response):
        assert dialect({"messages": messages, "input": messages}).request.messages[-1] == Message(
            "user", "Hello"
        )
