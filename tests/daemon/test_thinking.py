"""Budgets for thinking through each dialect's own client, on a real engine that would think for ever."""

from tests.daemon.conftest import VOCABULARY
from tests.daemon.test_anthropic import client_for
from tests.support.shaped import FIRST_BYTE_TOKEN, SPACE_TOKEN
from tests.support.wire import CHAT, saying

HELLO = [{"role": "user", "content": "Hello"}]
OPENER = SPACE_TOKEN + len(VOCABULARY.control) + 1
# The penalty halves "a", which the prompt holds, and the opener once it is said: one opener, then only "a".
PONDERING = {
    "logit_bias": {OPENER: 70, FIRST_BYTE_TOKEN + ord("a"): 100},
    "repeat_penalty": 2,
    "repeat_last_n": -1,
}
THOUGHT, ANSWER = "a" * 12, "a" * 5  # of 20 tokens, one opens the thought and two close it


def test_openais_client_with_logprobs(daemon, openai_for):
    reply = openai_for(daemon).chat.completions.with_raw_response.create(
        model="any",
        messages=HELLO,
        max_tokens=20,
        logprobs=True,
        extra_body={"thinking_token_budget": 12, **PONDERING},
    )
    [choice] = reply.parse().choices
    assert (choice.message.reasoning_content, choice.message.content) == (THOUGHT, ANSWER)
    assert [entry.token for entry in choice.logprobs.content] == [*ANSWER]
    assert "x-homeserve-ignored" not in reply.headers


def test_a_voice_command_on_responses_with_a_schema(daemon, openai_for):
    reply = openai_for(daemon).responses.create(
        model="any:voice",
        input="Hello",
        text={"format": {"type": "json_schema", "name": "state", "schema": {"const": "lit"}}},
        extra_body={"reasoning": {"max_tokens": 12}, **PONDERING},
    )
    assert (reply.output[0].content[0].text, reply.output_text) == (THOUGHT, '"lit"')


def test_anthropics_client(daemon):
    thinking = {"type": "enabled", "budget_tokens": 12}
    request = saying("Hello", max_tokens=20, thinking=thinking, extra_body=PONDERING)
    with client_for(daemon) as client, client.messages.stream(**request) as stream:
        thought, answer = stream.get_final_message().content
    assert (thought.thinking, answer.text) == (THOUGHT, ANSWER)


def test_ollamas_client(daemon, ollama_for):
    options = {"thinking_budget": 12, "num_predict": 20, **PONDERING}
    message = ollama_for(daemon).chat("any", HELLO, think=True, options=options).message
    assert (message.thinking, message.content) == (THOUGHT, ANSWER)


def test_a_crash_as_the_thought_is_closed_changes_nothing(start):
    daemon = start(exit_at_step=15, only_once=True)
    body = saying("Hello", max_tokens=20, reasoning_budget_tokens=12, **PONDERING)
    message = daemon.http.post(CHAT, json=body).json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"], daemon.loads()) == (THOUGHT, ANSWER, 2)
