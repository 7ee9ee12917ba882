"""Whatever the official clients' types allow in a request takes effect, is named as ignored, or is refused.

Each body is made up from those types, read by its dialect, and rendered with a real vocabulary.
"""

import re
from collections import defaultdict
from itertools import combinations
from random import Random
from typing import Literal, Required, TypedDict, get_args

import ollama as ollama_client
import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase

from homeserve.api.anthropic import requests as anthropic
from homeserve.api.ignored import for_header
from homeserve.api.llama import requests as llama
from homeserve.api.ollama import requests as ollama
from homeserve.api.openai import requests as openai
from homeserve.api.responses import requests as responses
from homeserve.chat.pictures import spelled, with_pictures
from homeserve.chat.requests import ChatRequest
from homeserve.values.errors import RequestError
from tests.support.planting import Planter, choices_of, fields_of
from tests.support.templates import HERMES_CALL, PLAIN, write_tagged_model

TEMPLATE = (
    "{% if tools %}<|turn|>tools:{{ tools|tojson }}<|end|>{% endif %}"
    "{% for m in messages %}<|turn|>{{ m.role }} {{ m.name }}:"
    "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
    + HERMES_CALL
    + "{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant :{% endif %}"
)
LAST = {"role": "user", "content": "Well?"}


class SourceFile(TypedDict, total=False):
    filename: str
    text: Required[str]
    time: int


class LlamaCompletion(TypedDict, total=False):
    """llama-server has no client with types, so these are from its README."""

    prompt: str
    stop: list[str]
    samplers: list[str]
    dry_sequence_breakers: list[str]
    grammar: str
    json_schema: dict
    lora: list[dict]
    model: str
    system_prompt: str
    response_fields: list[str]


class LlamaInfill(LlamaCompletion, total=False):
    input_prefix: str
    input_suffix: str
    input_extra: list[SourceFile]


OLLAMA = {"images": list[str], "role": Literal["system", "user", "assistant", "tool"]}
OLLAMA |= {"messages": list[ollama_client.Message], "options": ollama_client.Options}
DIALECTS = {
    "chat": (openai.chat, ChatParams, {"messages": [LAST]}, {}),
    "completions": (openai.completion, CompletionCreateParamsBase, {"prompt": "a"}, {}),
    "responses": (responses.response, ResponseCreateParamsBase, {"input": [LAST]}, {}),
    "anthropic": (anthropic.message, MessageCreateParamsBase, {"messages": [LAST]}, {}),
    "ollama-chat": (ollama.chat, ollama_client._types.ChatRequest, {"messages": [LAST]}, OLLAMA),
    "generate": (ollama.generate, ollama_client._types.GenerateRequest, {"prompt": "a"}, OLLAMA),
    "generate-raw": (
        ollama.generate,
        ollama_client._types.GenerateRequest,
        {"prompt": "a", "raw": True},
        OLLAMA,
    ),
    "llama-completion": (llama.completion, LlamaCompletion, {"prompt": "a"}, {}),
    "llama-infill": (llama.infill, LlamaInfill, {"input_prefix": "a", "input_suffix": "b"}, {}),
}
NOT_TO_BE_READ = re.compile(r"(^|_)id$|signature|encrypted|fingerprint|authorization")
ALSO_NAMES = {"name": ["tool_name"], "tool_name": ["name"], "earlier reasoning": ["thinking", "reasoning"]}
PAIRING_IDS = ("id", "call_id", "tool_call_id", "tool_use_id")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tagged_model(tmp_path_factory.mktemp("vocabulary"))


@pytest.fixture(scope="module")
def render(model):
    """Gives a request's prompt and its ignored names. A picture's tokens spell the text in its file."""
    prompter = model.prompter(TEMPLATE)

    def render(asked):
        request = asked.request
        if isinstance(request, ChatRequest):
            request = with_pictures(
                request, lambda file: spelled(model.vocabulary.tokenize(file[1:].decode()), 0)
            )
        prepared = prompter.prepare(request)
        return model.text(prepared.prompt.tokens), (*asked.ignored, *prepared.ignored)

    return render


def check(read, body, marks, render):
    """Assert that each mark is accounted for. Return False if the body was refused instead."""
    try:
        prompt, ignored = render(asked := read(body))
    except RequestError as error:
        assert error.status == 400 and error.param, (error.message, body)
        return False
    request, named = asked.request, {name.rpartition(".")[2] for name in ignored}
    named |= {spelling for name in named for spelling in ALSO_NAMES.get(name, ())}
    schema, choice = getattr(request, "schema", None), getattr(request, "tool_choice", None)
    effects = repr((asked.model, request.stop, schema, choice, asked.formatter))
    for mark in marks:
        context = (mark.keys, mark.types, ignored, body, prompt)
        is_hidden = (
            any(each.get("defer_loading") for each in mark.objects) and "tool_search_output" not in mark.types
        )
        is_cleared = any(each.get("clear_at") == "next_user_message" for each in mark.objects)
        is_secret = NOT_TO_BE_READ.search(mark.keys[-1]) or "redacted_thinking" in mark.types
        if "base64" in mark.sent or mark.text not in mark.sent:
            assert mark.sent.rpartition(",")[2] not in prompt, context
        # The model itself wrote a call's arguments, and needs a browser's ids to write the next.
        is_argument = {"action", "actions", "browser_state"} & {*mark.keys, *mark.types}
        if (is_secret and not is_argument) or is_hidden or (is_cleared and "definition" not in mark.keys):
            assert mark.text not in prompt, context
        assert (
            mark.text in prompt + effects
            or named & {mark.text, *mark.keys, *mark.types}
            or (is_hidden and "deferred" in named)
            or (mark.keys[-1] in PAIRING_IDS and pairs_a_call(mark))
            or is_cleared
        ), context
    check_order([mark for mark in marks if mark.text in prompt], prompt, body)
    return True


def pairs_a_call(mark):
    kinds = " ".join((*mark.types[-1:], *mark.keys[-2:]))
    return re.search(r"call|tool_use|tool_result|output|item_reference", kinds)


def check_order(marks, prompt, body):
    """A template has one place for tools, and a turn has one each for its thought, calls and results."""
    rows = defaultdict(list)
    for mark in marks:
        if not {"tools", "functions", "definition"} & set(mark.keys):
            rows[row_of(mark)].append(mark)
    for first, then in (pair for row in rows.values() for pair in combinations(row, 2)):
        fork = next(a[0] for a, b in zip(first.steps, then.steps, strict=False) if a[1] != b[1])
        if isinstance(fork, list):
            assert prompt.index(first.text) < prompt.index(then.text), (first.text, then.text, body, prompt)


def row_of(mark):
    for each in mark.objects:
        kind = each.get("type") if isinstance(each.get("type"), str) else ""
        if each.get("role") in ("tool", "function") or re.search(r"_output$|tool_result$|_call$", kind):
            return id(each)
    if {"thinking", "reasoning"} & {*mark.types, *mark.keys}:
        return "thoughts"
    is_call = {"tool_calls", "function_call"} & set(mark.keys) or re.search(
        "tool_use|program", " ".join(mark.types)
    )
    return "calls" if is_call else "texts"


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_field_is_accounted_for(dialect, render):
    read, shape, usual, overrides = DIALECTS[dialect]
    accepted = []
    for name, (hint, _) in fields_of(shape).items():
        for seed in range(30 if name in ("tools", "system", "input_extra") else 4):
            planter, body = Planter(Random(f"{name}{seed}"), overrides), dict(usual)
            planter.fill(body, name, hint)
            planter.add_unknown_key(body)
            if name == "tools":
                body["tools"].append({"name": "usual"})  # hosted tools alone are refused
            if name not in ("messages", "input"):
                accepted.append(check(read, body, planter.marks, render))
    assert sum(accepted) > 0.7 * len(accepted)


@pytest.mark.parametrize("dialect", ["chat", "responses", "anthropic", "ollama-chat"])
def test_every_kind_of_message_is_accounted_for_in_order(dialect, render):
    read, shape, usual, overrides = DIALECTS[dialect]
    (name,) = usual
    lists = choices_of(overrides.get(name) or fields_of(shape)[name][0])
    kinds = choices_of(next(get_args(each)[0] for each in lists if get_args(each)))
    # A later update undoes an earlier one, so those are only tried alone.
    mixable = [kind for kind in kinds if "ConfigurationUpdate" not in kind.__name__]
    accepted = []
    for seed in range(400 if kinds[1:] else 100):
        random, items = Random(seed), []
        planter, body = Planter(random, overrides), {name: items, "tools": [{"name": "usual"}]}
        for kind in [kinds[seed // 2 % len(kinds)]] if seed % 2 else random.choices(mixable, k=3):
            planter.fill(items, len(items), kind, ((body, name),))
        if dialect == "responses" and seed % 4 == 0:
            planter.add_unknown_item(items, ((body, name),))
        items.append(LAST)
        accepted.append(check(read, body, planter.marks, render))
        items.pop()
        if items[-1].get("role") == "user":
            check(read, body, [m for m in planter.marks if "clear_at" not in str(m.objects[1:2])], render)
    assert sum(accepted) > 0.97 * len(accepted)


def test_what_a_model_or_its_template_has_no_use_for_is_named(model):
    history = [
        {"role": "user", "content": "Look", "images": ["aGk="]},
        {"role": "assistant", "content": "Nice.", "thinking": "A cat."},
        LAST,
    ]
    asked = ollama.chat(
        {"messages": history, "think": "high", "chat_template_kwargs": {"mood": 1, "tools": 2}}
    )
    assert asked.ignored == ()
    assert model.prompter(PLAIN).prepare(asked.request).ignored == (
        *("pictures", "earlier reasoning", "thinking", "reasoning effort"),
        *("chat_template_kwargs.mood", "chat_template_kwargs.tools"),
    )


def test_a_request_that_is_used_whole_has_nothing_named():
    call = {"id": "a", "type": "function", "function": {"name": "ls", "arguments": "{}"}}
    answer = {"role": "assistant", "reasoning_content": "Hm.", "reasoning": "Hm.", "tool_calls": [call]}
    messages = [LAST, answer, {"role": "tool", "tool_call_id": "a", "name": "ls", "content": "b"}]
    tools = [{"type": "function", "function": {"name": "ls", "parameters": {}, "strict": False}}]
    form = {"type": "json_schema", "json_schema": {"schema": {"const": 1}, "strict": True}}
    body = {"Messages": messages, "tools": tools, "response_format": form, "n": 1, "store": False, "user": ""}
    assert openai.chat(body | {"tool_choice": {"type": "function", "function": {"name": "ls"}}}).ignored == ()


def test_names_that_a_client_chose_stay_plain_and_bounded():
    names = for_header(["a\r\nSet-Cookie: b=c", "é", " x,y ", "z" * 10_000, *map(str, range(10_000))])
    assert names[:4] == ("aSet-Cookie bc", "unnamed", "xy", "z" * 80)
    assert len(", ".join(names)) < 2100 and names[-1] == f"and {10_005 - len(names)} more"
