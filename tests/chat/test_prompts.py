import json
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from homeserve.chat.events import ToolCall
from homeserve.chat.requests import ChatRequest, Message, NamedTool, RawRequest, Tool
from homeserve.values.errors import RequestError
from tests.support.shaped import BOS_TOKEN, END_TOKEN, Vocabulary, write_shape
from tests.support.templates import ADDED, BY_SYNTAX, PLAIN, Model, read_reply

ARGUMENTS = {"count": 7, "done": True, "item": 'a "b"\n🦔', "more": {"k": None}, "tags": ["x"], "zip": "7"}
KINDS = {
    "count": "integer",
    "done": "boolean",
    "item": "string",
    "more": "object",
    "tags": "array",
    "zip": "string",
}
ADD = Tool("add", "Adds to the list.", {"properties": {key: {"type": kind} for key, kind in KINDS.items()}})
DEFAULT_SYSTEM = "{% if messages[0].role != 'system' %}<|turn|>system:Be kind.<|end|>{% endif %}" + PLAIN
REFUSE = "{% if CONDITION %}{{ raise_exception('Not like that') }}{% endif %}"


def user(text):
    return Message("user", text)


def chat(*messages, **options):
    return ChatRequest(messages, **options)


def rendered(model, source, request):
    return model.text(model.prompter(source).prepare(request).prompt.tokens).removeprefix("<s>")


def refusal(prompter, request):
    with pytest.raises(RequestError) as caught:
        prompter.prepare(request)
    assert caught.value.status == 400
    return caught.value


@pytest.mark.parametrize("add_bos", [False, True])
@pytest.mark.parametrize("opening", ["", "{{ bos_token }}", " {{ bos_token }}", "<s>{{ bos_token }}"])
def test_there_is_one_bos_if_anything_calls_for_it_and_never_two(tmp_path, add_bos, opening):
    model = Model.load(write_shape("tiny-dense", tmp_path / "m.gguf", Vocabulary(add_bos=add_bos)))
    prompter = model.prompter(opening + PLAIN)
    for request in (chat(user("<s>hi")), RawRequest("<s>hi" if opening else "hi")):
        tokens = prompter.prepare(request).prompt.tokens
        assert tokens.count(BOS_TOKEN) == (tokens[0] == BOS_TOKEN) == bool(add_bos or opening)


@pytest.mark.parametrize("source", [PLAIN, *BY_SYNTAX.values()], ids=["generic", *BY_SYNTAX])
def test_nothing_a_client_writes_becomes_a_control_token(model, source):
    special = {**model.vocabulary.control, **model.vocabulary.added}
    quoted = "".join(text for text in special if text in source or "|" in text or text[0] == "[")

    def structure(text):
        call = ToolCall("add", {text: text, "list": [text]}, text)
        tool = Tool("add", text, {"properties": {text: {"type": "string", "description": text}}})
        messages = [Message("system", text), user(text), Message("assistant", text, text, (call,))]
        request = chat(*messages, Message("tool", text, tool_call_id=text), tools=(tool,))
        tokens = model.prompter(source).prepare(request).prompt.tokens
        return [token for token in tokens if token in special.values()]

    assert structure("x" + quoted) == structure("x")


@given(st.lists(st.sampled_from(["<|end|>", "<|turn|>", "<think>", "<", "|", "end|>", "<s>", " ", "é"])))
def test_quoted_control_text_reaches_the_model_unchanged(model, scraps):
    text = "".join(scraps)
    tokens = model.prompter().prepare(chat(user(text))).prompt.tokens
    assert model.text(tokens) == f"<s><|turn|>user:{text}<|end|><|turn|>assistant:"
    assert (tokens.count(END_TOKEN), tokens.count(model.vocabulary.added["<think>"])) == (1, 0)


def test_quoted_control_text_gains_no_space_from_a_tokenizer_that_adds_one(tmp_path):
    spaced = {"tokenizer.ggml.add_space_prefix": True}
    model = Model.load(
        write_shape("tiny-dense", tmp_path / "m.gguf", Vocabulary(added=ADDED), metadata=spaced)
    )
    assert model.vocabulary.adds_space
    assert "a<think>b<|end|>c" in rendered(model, PLAIN, chat(user("a<think>b<|end|>c")))


def test_ordinary_text_is_tokenized_as_one_string(starter_model):
    starter = Model.load(starter_model)
    source = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    text = "\n\n  Grüße <b> 🦔 <|almost|> \n"
    whole = starter.vocabulary.tokenize(f"<|im_start|>user\n{text}<|im_end|>\n")
    assert list(starter.prompter(source).prepare(chat(user(text))).prompt.tokens) == whole


def test_an_added_token_that_is_only_text_stays_whole(model):
    assert model.vocabulary.added["<table>"] in model.prompter().prepare(chat(user("<table>"))).prompt.tokens


def test_half_an_emoji_and_a_nul_are_no_trouble(model):
    assert "user:a\ufffd\0b\ufffd<|end|>" in rendered(model, PLAIN, chat(user("a\ud83e\0b\udb7f")))


def test_only_the_templates_fixed_opening_is_public(model):
    def public(request):
        prompt = model.prompter(DEFAULT_SYSTEM).prepare(request).prompt
        return model.text(prompt.tokens[: prompt.public_tokens])

    assert public(chat(user("a kayak"))) == "<s><|turn|>system:Be kind.<|end|><|turn|>user:"
    assert public(chat(Message("system", "Be kind."), user("a kayak"))) == "<s><|turn|>system:"
    assert public(chat(user("a kayak"), tools=(ADD,))) == "<s><|turn|>system:"
    assert public(RawRequest("<|turn|>system:")) == "<s>"


def test_branch_points_follow_the_system_text_and_precede_the_generation_prompt(model):
    request = chat(Message("system", "Rules."), user("One."), Message("assistant", "Two."), user("Three."))
    prompt = model.prompter().prepare(request).prompt
    first, last = prompt.branch_points
    assert model.text(prompt.tokens[:first]) == "<s><|turn|>system:Rules.<|end|><|turn|>user:"
    assert model.text(prompt.tokens[last:]) == "<|turn|>assistant:"


def test_an_oversized_prompt_is_refused_with_both_counts(model):
    prompter = model.prompter(context_tokens=1024)
    assert len(prompter.prepare(RawRequest("x" * 1022)).prompt.tokens) == 1023
    error = refusal(prompter, RawRequest("x" * 1499))
    assert (error.code, "1,500 tokens; the limit is 1,024" in error.message) == (
        "context_length_exceeded",
        True,
    )


def test_a_vast_prompt_is_refused_from_a_sample(starter_model):
    error = refusal(Model.load(starter_model).prompter(context_tokens=1024), RawRequest(" fox" * 2_000_000))
    assert "about 2,000,000 tokens; the limit is 1,024" in error.message


def test_hugging_faces_extensions_work(model):
    source = (
        "{{ strftime_now('%Y') }}{% for m in messages %}{% generation %}{{ m|tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ mood }}"
    )
    text = rendered(
        model,
        source,
        chat(user("<é>"), Message("assistant", "unseen"), template_variables={"mood": "!", "messages": []}),
    )
    assert text[4:] == '{"role": "user", "content": "<é>"}!'
    assert abs(int(text[:4]) - datetime.now().year) <= 1


def test_a_template_cannot_reach_pythons_internals(model):
    with pytest.raises(Exception, match="unsafe"):
        model.prompter("{{ messages.__class__.__mro__ }}" + PLAIN)


def test_a_templates_refusal_is_a_400_in_its_own_words(model):
    prompter = model.prompter(REFUSE.replace("CONDITION", "messages[0].content == 'Boo'") + PLAIN)
    assert "Not like that" in refusal(prompter, chat(user("Boo"))).message


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (PLAIN, "system:A\n\nB user:q assistant:a system:C user:r"),
        (
            REFUSE.replace("CONDITION", "'system' in messages[1:]|map(attribute='role')") + PLAIN,
            "system:A\n\nB user:q assistant:a user:C\n\nr",
        ),
        (
            REFUSE.replace("CONDITION", "'system' in messages|map(attribute='role')") + PLAIN,
            "user:A\n\nB\n\nq assistant:a user:C\n\nr",
        ),
        (
            PLAIN.replace("in messages", "in messages if m.role != 'system'"),
            "user:A\n\nB\n\nq assistant:a user:C\n\nr",
        ),
    ],
)
def test_system_text_is_never_refused_or_lost(model, source, expected):
    first, second, late = (Message("system", text) for text in "ABC")
    text = rendered(model, source, chat(first, second, user("q"), Message("assistant", "a"), late, user("r")))
    assert text.replace("<|turn|>", "").replace("<|end|>", " ") == f"{expected} assistant:"


@pytest.mark.parametrize("name", ["generic", *BY_SYNTAX])
def test_the_syntax_is_recognised_and_a_rendered_call_reads_back(model, name):
    turn = Message("assistant", tool_calls=(ToolCall("add", ARGUMENTS),))
    request = chat(user("Go."), turn, Message("tool", "Done."), tools=(ADD,), thinking=False)
    prepared = model.prompter(BY_SYNTAX.get(name, PLAIN)).prepare(request)
    assert prepared.reply_format.syntax.name == name
    text = model.text(prepared.prompt.tokens)
    assert "Adds to the list." in text
    call = (
        text.split("<|turn|>assistant:")[1]
        .split("<|turn|>")[0]
        .removesuffix("<|end|>")
        .removesuffix("<|stop|>")
    )
    pieces = map(model.piece, model.vocabulary.tokenize(call))
    assert read_reply(prepared.parser(), pieces) == ("", "", [("add", ARGUMENTS)], "tool_calls")


def test_tool_choice_none_offers_no_tools(model):
    prepared = model.prompter().prepare(chat(user("Go."), tools=(ADD,), tool_choice="none"))
    assert "Adds to" not in model.text(prepared.prompt.tokens)
    assert read_reply(prepared.parser(), ['<tool_call>{"name": "add"}</tool_call>'])[2] == []


def test_a_template_that_trips_over_a_schema_is_shown_a_plainer_one(model):
    kinds = "{% for t in tools %}{% for p in t.function.parameters.properties.values() %}{{ p.type + ';' }}"
    tool = Tool("add", "", {"properties": {"a": {}, "b": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}})
    source = kinds + "{% endfor %}{% endfor %}" + BY_SYNTAX["hermes"]
    assert rendered(model, source, chat(user("Go."), tools=(tool,))).startswith("string;integer;")


def seen_by_template(model, *messages):
    source = "{{ messages|tojson if tell }}###" + BY_SYNTAX["hermes"]
    text = rendered(model, source, chat(*messages, template_variables={"tell": True}))
    return json.loads(text.partition("###")[0])


@pytest.mark.parametrize(
    "results",
    [
        [Message("tool", "lit"), Message("tool", "noon")],
        [Message("tool", "noon", name="clock"), Message("tool", "lit")],
        [Message("tool", "noon", tool_call_id="call_b"), Message("tool", "lit", tool_call_id="call_a")],
    ],
    ids=["order", "name", "id"],
)
def test_results_are_paired_with_their_calls(model, results):
    calls = (ToolCall("lamp", {}, "call_a"), ToolCall("clock", {}, "call_b"))
    _, turn, *seen = seen_by_template(model, user("Go."), Message("assistant", tool_calls=calls), *results)
    ids = [call["id"] for call in turn["tool_calls"]]
    assert [(m["name"], m["content"], m["tool_call_id"]) for m in seen] == [
        ("lamp", "lit", ids[0]),
        ("clock", "noon", ids[1]),
    ]
    assert ids[0] != ids[1] and all(len(name) == 9 and name.isalnum() for name in ids)


def test_a_result_whose_call_was_cut_from_the_history_is_kept_as_text(model):
    (seen,) = seen_by_template(model, Message("tool", "lit"), user("And now?"))
    assert seen == {"role": "user", "content": "Result of an earlier tool call: lit\n\nAnd now?"}


def test_several_calls_are_retold_one_a_turn_where_the_syntax_has_room_for_one(model):
    turn = Message("assistant", tool_calls=(ToolCall("lamp", {}), ToolCall("clock", {})))
    results = Message("tool", "lit"), Message("tool", "noon")
    text = rendered(model, BY_SYNTAX["llama3"], chat(user("Go."), turn, *results))
    assert sorted(["lit", "noon", "lamp", "clock"], key=text.index) == ["lamp", "lit", "clock", "noon"]


def test_reasoning_sent_back_inside_an_answer_moves_to_its_own_field(model):
    seen = seen_by_template(
        model, user("2+2?"), Message("assistant", "<think>Hm.</think>\n\nFour."), user("Sure?")
    )
    assert (seen[1]["reasoning_content"], seen[1]["content"]) == ("Hm.", "Four.")


@pytest.mark.parametrize(
    ("name", "options", "ending", "thought"),
    [
        ("hermes", {}, "assistant:", ""),
        ("hermes", {"thinking": False}, "<think></think>", ""),
        ("hermes", {"schema": {}}, "<think></think>", ""),
        ("hermes", {"schema": {}, "thinking": True}, "assistant:", ""),
        ("qwen-tags", {}, "<think>\n", "Hm"),
        ("qwen-tags", {"thinking": False}, "<think>\n\n</think>\n\n", ""),
        ("gpt-oss", {"thinking": False}, "<|channel|>analysis<|message|><|end|><|start|>assistant", ""),
    ],
)
def test_thinking_is_switched_and_the_parser_knows_if_the_prompt_opened_it(
    model, name, options, ending, thought
):
    prepared = model.prompter(BY_SYNTAX[name]).prepare(chat(user("2+2?"), **options))
    assert model.text(prepared.prompt.tokens).endswith(ending)
    assert read_reply(prepared.parser(), ["Hm"])[0] == thought


@pytest.mark.parametrize(
    ("name", "begun", "ending", "reply"),
    [
        ("llama3", Message("assistant", "It is"), "assistant:It is", ("", " four")),
        ("qwen-tags", Message("assistant", "It is", "Hm."), "<think>\nHm.\n</think>\n\nIt is", ("", " four")),
        ("hermes", Message("assistant", reasoning="Maybe"), "assistant:<think>\nMaybe", ("four", "")),
        ("gpt-oss", Message("assistant", "It is"), "<|channel|>final<|message|>It is", ("", " four")),
    ],
)
def test_a_final_message_is_continued(model, name, begun, ending, reply):
    prepared = model.prompter(BY_SYNTAX[name]).prepare(chat(user("2+2?"), begun, continue_final_message=True))
    assert model.text(prepared.prompt.tokens).endswith(ending)
    assert read_reply(prepared.parser(), [" four"])[:2] == reply


def test_a_raw_prompt_has_no_template_and_its_markers_are_tokens(model):
    tokens = model.prompter().prepare(RawRequest("<|fim_prefix|>a")).prompt.tokens
    assert (model.text(tokens), len(tokens)) == ("<s><|fim_prefix|>a", 3)


def test_a_suffix_asks_for_the_middle_and_both_sides_are_plain_text(model):
    tokens = model.prompter().prepare(RawRequest("a<|end|>", suffix="b")).prompt.tokens
    assert model.text(tokens) == "<s><|fim_prefix|>a<|end|><|fim_suffix|>b<|fim_middle|>"
    assert END_TOKEN not in tokens


def test_a_suffix_needs_a_model_with_the_tokens_for_it(tiny_dense):
    assert refusal(Model.load(tiny_dense).prompter(), RawRequest("a", suffix="b")).param == "suffix"


@pytest.mark.parametrize(
    ("request_", "param"),
    [
        (chat(), "messages"),
        (chat(user("Go."), tool_choice="required"), "tool_choice"),
        (chat(user("Go."), tools=(ADD,), tool_choice=NamedTool("remove")), "tool_choice"),
        (chat(user("Go."), continue_final_message=True), "continue_final_message"),
        (chat(user("Go."), stop=("x" * 300,)), "stop"),
        (RawRequest((5, 10**6)), "prompt"),
        (RawRequest((-1,)), "prompt"),
    ],
)
def test_an_impossible_request_names_the_field(model, request_, param):
    assert refusal(model.prompter(), request_).param == param
