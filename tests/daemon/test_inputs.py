"""Requests that once failed, each sent to a real daemon.

A file in tests/inputs holds a request, the `config` it needs, any `model_output` to script, and the right
result in words. The function here of the same name, with underscores, checks that result.
"""

import json
import re
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import httpx
import pytest

from homeserve.api.compression import zstd
from tests.support.daemon import running_daemon
from tests.support.wire import chunks_of

INPUTS = Path(__file__).parents[1] / "inputs"
CASES = {path.stem: json.loads(path.read_text()) for path in sorted(INPUTS.glob("*.json"))}


@dataclass
class Result:
    response: httpx.Response
    prompt: str
    """As the model saw it. Empty if the request never got that far."""

    @property
    def body(self):
        assert self.response.status_code == 200, self.response.text
        return self.response.json()

    @property
    def ignored(self):
        return self.response.headers.get("x-homeserve-ignored", "")

    @property
    def message(self):
        return self.body["choices"][0]["message"]

    @property
    def calls(self):
        assert self.body["choices"][0]["finish_reason"] == "tool_calls"
        functions = [call["function"] for call in self.message["tool_calls"]]
        return [(function["name"], json.loads(function["arguments"])) for function in functions]

    @property
    def error(self):
        assert self.response.status_code == 400, self.response.text
        return self.response.json()["error"]


def generate_context(result):
    assert isinstance(result.body["context"], list)


def json_object_bad_schema(result):
    assert result.error["param"] == "response_format"


def legacy_functions(result):
    call = result.message["function_call"]
    assert (call["name"], json.loads(call["arguments"])) == ("note", {"text": "buy leeks"})
    assert result.body["choices"][0]["finish_reason"] == "function_call" and "Saves a note." in result.prompt


def top_level_json_schema(result):
    assert json.loads(result.message["content"]) == "42"


def template_date(result):
    days = (date.today(), date.today() - timedelta(days=1))  # Midnight may have passed.
    assert any(f"Today: {day:%d %b %Y}<" in result.prompt for day in days)


def alternation_two_users(result):
    assert result.message and "Tidy the notes.\n\nOnly the old ones." in result.prompt


def chained_ref_string(result):
    assert result.calls == [("post", {"zip": "12345"})]


def gemma4_equals_sign(result):
    assert (result.calls, result.message["content"] or "") == ([("note", {"text": "buy leeks"})], "")


gemma4_single_quotes = glm_own_call_syntax = gemma4_equals_sign


def qwen_call_inside_thought(result):
    gemma4_equals_sign(result)
    assert result.message["reasoning_content"] == "I should save this."


def qwen_call_without_opener(result):
    assert (result.calls, result.message["content"]) == ([("note", {"text": "buy leeks"})], "Saving it.")


def gemma4_text_before_call(result):
    assert result.message and "<|turn>model\nSaving that.<|tool_call>call:note{" in result.prompt
    assert result.prompt.endswith("<|tool_response>saved<tool_response|>")


def gemma4_two_answers_in_a_row(result):
    assert result.message and "<|turn>model\nHi.\n\nIt is noon.<turn|>" in result.prompt


def harmony_markup_in_history(result):
    assert (
        result.message
        and "<|start|>assistant<|channel|>final<|message|>Hi." in result.prompt
        and result.prompt.count("<|channel|>") == 1
    )


def image_earlier_in_history(result):
    assert result.message and "What is this?\n\n[A picture, which you cannot see]" in result.prompt
    assert "pictures" in result.ignored


def late_system_erases_rules(result):
    places = [result.prompt.index(text) for text in ("Never unlock", "Saves a note.", "Hi.", "It is noon.")]
    assert result.message and places == sorted(places)


def no_user_turn(result):
    assert result.message and "buy leeks" in result.prompt and "tool\nsaved" in result.prompt


def pattern_literal_brace(result):
    assert re.fullmatch(
        r'{"slot": ?"{[a-z]+(}("}?)?)?', result.message["content"]
    )  # It may run out of tokens.


def schema_not_ignored(result):
    assert json.loads(result.message["content"]) == {"a": "zq"}


def unknown_thought_tags(result):
    assert result.prompt.endswith("<x:think></x:think>")


def strict_reply_breaks_unique_items(result):
    assert result.error["code"] == "schema_not_met" and "`uniqueItems` at `tags`" in result.error["message"]


def strict_stream_breaks_unique_items(result):
    assert "schema_not_met" in result.response.text and '"stop"' not in result.response.text


def pattern_unclosed_group(result):
    assert "at `slot`: unclosed group" in result.error["message"]


def long_chat_in_ollamas_dialect(result):
    dropped = int(result.response.headers["x-homeserve-dropped-messages"])
    assert result.body["done"] and dropped in (2, 4) and "Be brief." in result.prompt
    assert "first" not in result.prompt and "last" in result.prompt


def additional_tools_dropped(result):
    assert result.body and "List the files in a folder" in result.prompt and not result.ignored


def tool_search_refused(result):
    assert result.body and '"name": "tool_search", "description": "Find more tools"' in result.prompt


def deferred_tools_all_loaded(result):
    assert result.body and "list_files" in result.prompt and "later" not in result.prompt
    assert result.ignored == "tools.deferred"


def tool_addition(result):
    assert result.body and "later1" in result.prompt and "later0" not in result.prompt


def document_title_dropped(result):
    for title, code in (("shed", 1234), ("gate", 4711)):
        assert f'<document title="{title}.txt">\nThe code is {code}.\n</document>' in result.prompt


def item_reference(result):
    assert result.body and "no longer kept" in result.prompt and result.ignored == "input.item_reference"


def responses_text_format_not_echoed(result):
    last = chunks_of(result.response.text)[0][-1]
    assert last["response"]["text"] == CASES["responses-text-format-not-echoed"]["body"]["text"]


def zstd_body(result):
    assert result.body["object"] == "response" and "Hi" in result.prompt


def template_of(name):
    return CASES[name]["config"].get("chat_template", "")


@pytest.fixture(scope="module")
def send(tiny_dense, tmp_path_factory):
    """Keeps one daemon for as long as the cases use the same template."""
    script = tmp_path_factory.mktemp("inputs") / "script.json"
    prompt, daemons = script.with_suffix(".prompt"), {}

    def send(name):
        case, template = CASES[name], template_of(name)
        script.write_text(json.dumps({"reply": case.get("model_output")}))
        prompt.write_text("")
        if template not in daemons:
            daemons.clear()
            running.close()
            settings = {"limits": {"context": 2048}}
            settings |= {"chat_template": str(INPUTS / template)} if template else {}
            folder, env = tmp_path_factory.mktemp("daemon"), {"FAKE_WORKER": str(script)}
            daemons[template] = running.enter_context(
                running_daemon(tiny_dense, folder, settings, "tests.support.fake_worker", env)
            )
        # This model spends a token on each byte.
        body = case["body"] | ({"max_tokens": 500} if "model_output" in case else {})
        data = json.dumps(body).encode()
        data = zstd.compress(data) if "content-encoding" in case["headers"] else data
        http = daemons[template].http
        response = http.request(case["method"], case["path"], headers=case["headers"], content=data)
        return Result(response, prompt.read_text())

    with ExitStack() as running:
        yield send


@pytest.mark.parametrize("name", sorted(CASES, key=template_of))
def test_input(send, name):
    globals()[name.replace("-", "_")](send(name))
