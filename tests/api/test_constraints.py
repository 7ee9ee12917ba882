"""Every peer's spelling of a constraint, on every route: it is honoured, or refused by name."""

import json

import pytest

from homeserve.api.anthropic import requests as anthropic
from homeserve.api.llama import requests as llama
from homeserve.api.ollama import requests as ollama
from homeserve.api.openai import requests as openai
from homeserve.api.responses import requests as responses
from homeserve.chat.requests import ANY_JSON_OBJECT
from homeserve.values.errors import RequestError

CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
ROUTES = [
    lambda fields: openai.chat(CHAT | fields),
    lambda fields: openai.completion({"prompt": "a"} | fields),
    lambda fields: ollama.chat(CHAT | fields),
    lambda fields: ollama.chat(CHAT | {"options": fields}),
    lambda fields: ollama.generate({"prompt": "a", "raw": True} | fields),
    lambda fields: responses.response({"input": "a"} | fields),
    lambda fields: anthropic.message(CHAT | fields),
    lambda fields: llama.completion({"prompt": "a"} | fields),
]
SCHEMA = {"enum": ["a", "b"]}
FLAT = {"type": "json_schema", "schema": SCHEMA}


@pytest.mark.parametrize(
    ("fields", "strict"),
    [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA, "strict": True}}},
            True,
        ),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, False),
        ({"response_format": {"type": "json", "value": SCHEMA}}, False),
        ({"response_format": {"type": "json_object"}, "guided_json": SCHEMA}, False),
        ({"text": {"format": FLAT | {"strict": True}}}, True),
        ({"output_config": {"format": FLAT}}, True),
        ({"output_format": FLAT}, True),
        ({"format": SCHEMA}, False),
        ({"json_schema": SCHEMA}, False),
        ({"json_schema": json.dumps(SCHEMA)}, False),
        ({"structured_outputs": {"json": SCHEMA}}, False),
        ({"nvext": {"guided_json": SCHEMA}}, False),
    ],
)
def test_a_schema_is_honoured(fields, strict):
    for read in ROUTES:
        request = read(fields).request
        assert (request.schema, request.strict) == (SCHEMA, strict)


@pytest.mark.parametrize("fields", [{"format": "json"}, {"structured_outputs": {"json_object": True}}])
def test_json_mode_is_honoured(fields):
    assert all(read(fields).request.schema == ANY_JSON_OBJECT for read in ROUTES)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"grammar": 'root ::= "a"'}, "grammar"),
        ({"guided_choice": ["a"]}, "guided_choice"),
        ({"regex": "a+"}, "regex"),
        ({"structured_outputs": {"regex": "a+"}}, "structured_outputs.regex"),
        ({"bad_words": ["a"]}, "bad_words"),
        ({"stop_token_ids": [2]}, "stop_token_ids"),
        ({"min_tokens": 5}, "min_tokens"),
        ({"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"best_of": 3}, "best_of"),
        ({"json_schema": 5}, "json_schema"),
        ({"guided_json": "{broken"}, "guided_json"),
        ({"response_format": {"type": "json_object", "schema": 123}}, "response_format"),
        ({"response_format": {"type": "regex", "value": "a+"}}, "response_format"),
        ({"format": SCHEMA, "json_schema": {"const": 1}}, "json_schema"),
    ],
)
def test_the_rest_is_refused_by_name(fields, name):
    for read in ROUTES:
        with pytest.raises(RequestError) as caught:
            read(fields)
        assert (caught.value.status, caught.value.param) == (
            400,
            name,
        ) and f"`{name}`" in caught.value.message


def test_a_constraint_that_asks_for_nothing_passes():
    idle = {"grammar": "", "bad_words": [], "min_tokens": 0, "modalities": ["text"], "n": 1, "text": "a"}
    assert all(read(idle).request.schema is None for read in ROUTES)


def test_what_only_shades_a_reply_is_named_as_passed_over():
    assert all(read({"mirostat": 2, "shift": True}).ignored == ("mirostat", "shift") for read in ROUTES)


def test_a_custom_tools_grammar_is_shown_to_the_model_and_cannot_be_forced():
    tool = {"type": "custom", "name": "patch", "format": {"syntax": "lark", "definition": 'start: "+"'}}
    asked = responses.response({"input": "a", "tools": [tool]})
    assert 'start: "+"' in asked.request.tools[0].parameters["properties"]["input"]["description"]
    assert asked.ignored == ("tools.format",)
    with pytest.raises(RequestError, match="`format` is not offered"):
        responses.response({"input": "a", "tools": [tool], "tool_choice": "required"})
