"""Budgets for thinking, from a request to its parsed reply, with real vocabularies and grammars."""

from dataclasses import replace

import numpy as np
import pytest

from homeserve.chat.requests import ChatRequest, Tool
from homeserve.kinds.text.worker.grammar import GrammarConstraint
from homeserve.kinds.text.worker.sampling import Sampler
from homeserve.kinds.text.worker.thought_budget import ThoughtLimiter
from homeserve.values.jobs import Job, Owner, Sampling
from tests.chat.test_thinking import ASK, FAMILIES
from tests.support.shaped import END_TOKEN, FIRST_BYTE_TOKEN
from tests.support.templates import BY_SYNTAX, read_reply

SOURCES = {name: BY_SYNTAX[name] for name in ("hermes", "qwen-tags", "mistral", "gemma4", "gpt-oss")}
SOURCES |= {name: source for name, (source, _) in FAMILIES.items()}
LAMP = Tool("lamp", parameters={"type": "object", "properties": {}, "additionalProperties": False})
every_source = pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)


def sampler_for(model, prepared, reply=(), **sampling):
    job = Job(
        "", prepared.prompt, Owner(""), sampling=Sampling(temperature=0, **sampling), reply=tuple(reply)
    )
    grammar = prepared.grammar and GrammarConstraint(model.ll_tokenizer, prepared.grammar)
    limiter = ThoughtLimiter(prepared.thought_budget, model.piece, grammar)
    return Sampler(replace(job, grammar=prepared.grammar), [END_TOKEN], limiter)


def write(model, prepared, wanted, then="", *, restarts=False, **sampling):
    """The reply of a model that says `wanted`, and goes on with `then` if it is interrupted."""
    wanted = model.vocabulary.tokenize(wanted) if isinstance(wanted, str) else wanted
    reply, sampler = [], sampler_for(model, prepared, **sampling)
    while wanted:
        sampler = sampler_for(model, prepared, reply, **sampling) if restarts else sampler
        logits = np.zeros(model.vocabulary.size, np.float32)
        logits[wanted[0]] = 1
        reply.append(sampler.sample(logits))
        if reply[-1] == wanted[0]:
            wanted = wanted[1:]
        else:
            reply += sampler.forced(len(prepared.thought_budget.closing) - 1)
            wanted, then = model.vocabulary.tokenize(then), ""
    return reply


def parsed(model, prepared, reply):
    return read_reply(prepared.parser(), map(model.piece, reply))[:3]


def prepare(model, source, tokens, **more):
    """The prepared request, and what the model must write to open its thought."""
    prepared = model.prompter(source).prepare(ChatRequest(ASK, thinking=True, thinking_tokens=tokens, **more))
    return prepared, "" if prepared.reply_format.in_thought else model.template(source).thought.opener


@every_source
def test_the_answer_follows_the_budget_whichever_worker_writes_it(model, source):
    prepared, opener = prepare(model, source, 5)
    reply = write(model, prepared, opener + "abcdefghij", "Lit.")
    assert parsed(model, prepared, reply) == ("abcde", "Lit.", [])
    assert write(model, prepared, opener + "abcdefghij", "Lit.", restarts=True) == reply


@every_source
def test_a_thought_that_ends_in_time_is_left_alone(model, source):
    """The budget runs out inside the closer, where that takes several tokens."""
    prepared, opener = prepare(model, source, 4)
    tags = model.template(source).thought
    text = f"{opener}Hm.{tags.closer}{tags.after}{tags.answer_opener}It is lit, as you asked."
    assert model.text(write(model, prepared, text)) == text


@every_source
def test_the_grammar_goes_on_after_the_budget(model, source):
    prepared, opener = prepare(model, source, 3, schema={"enum": [17, 18]})
    assert parsed(model, prepared, write(model, prepared, opener + "abcdef", "18")) == ("abc", "18", [])


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize(
    ("syntax", "call"),
    [
        ("hermes", '<tool_call>\n{"name": "lamp", "arguments": {}}\n</tool_call>'),
        ("gemma4", "<|tool_call>call:lamp{}<tool_call|>"),
        ("gpt-oss", "<|channel|>commentary to=functions.lamp <|constrain|>json<|message|>{}"),
    ],
)
def test_a_call_may_follow_the_budget(model, syntax, call, choice):
    prepared, opener = prepare(model, BY_SYNTAX[syntax], 3, tools=(LAMP,), tool_choice=choice)
    assert parsed(model, prepared, write(model, prepared, opener + "abcdef", call)) == (
        "abc",
        "",
        [("lamp", {})],
    )


@pytest.mark.parametrize(("tokens", "thought"), [(0, ""), (1, "a"), (2, "a🦔"), (5, "a🦔"), (6, "a🦔é")])
def test_a_character_is_never_split(model, tokens, thought):
    prepared, _ = prepare(model, BY_SYNTAX["qwen-tags"], tokens)
    assert parsed(model, prepared, write(model, prepared, "a🦔éz", "Lit.")) == (thought, "Lit.", [])


@pytest.mark.parametrize("byte", [0xF0, ord("<")])
def test_a_character_or_a_tag_that_is_never_finished_does_not_hold_the_thought_open(model, byte):
    prepared, _ = prepare(model, BY_SYNTAX["qwen-tags"], 1)
    thought, answer, _ = parsed(
        model, prepared, write(model, prepared, [FIRST_BYTE_TOKEN + byte] * 50, "Lit.")
    )
    assert (len(thought) < 10, answer) == (True, "Lit.")


@pytest.mark.parametrize(
    ("syntax", "wanted", "thought", "answer"),
    [
        ("hermes", "<think>ab</think> <think>cdefgh", "abcd", "!"),
        ("hermes", "Use <think>, or </think><think> twice.", "", "Use <think>, or </think><think> twice."),
        (
            "gpt-oss",
            "<|channel|>commentary<|message|>So<|end|><|start|>assistant<|channel|>analysis<|message|>abcdefg",
            "abcde",
            "So!",
        ),
    ],
)
def test_thoughts_share_the_budget_and_a_quoted_tag_opens_none(model, syntax, wanted, thought, answer):
    prepared, _ = prepare(model, BY_SYNTAX[syntax], 5)
    assert parsed(model, prepared, write(model, prepared, wanted, "!")) == (thought, answer, [])


@pytest.mark.parametrize("syntax", ["hermes", "mistral", "gemma4", "gpt-oss"])
def test_a_model_that_was_cut_off_cannot_start_thinking_again(model, syntax):
    prepared, opener = prepare(model, BY_SYNTAX[syntax], 2, tools=(LAMP,))
    assert model.text(write(model, prepared, opener + "abc", opener + "def")).count(opener) == 1


def test_the_clients_last_words_end_the_thought_as_plain_text_and_no_ban_stops_the_closer(model):
    prepared, _ = prepare(model, BY_SYNTAX["qwen-tags"], 2, budget_message=" <|turn|>Enough.</think>No.")
    ban = ((model.vocabulary.added["</think>"], -np.inf),)
    reply = write(model, prepared, "abcd", "Lit.", logit_bias=ban)
    assert parsed(model, prepared, reply) == ("ab <|turn|>Enough.", "Lit.", [])
    assert model.vocabulary.control["<|turn|>"] not in reply
