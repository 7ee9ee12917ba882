import pytest
from hypothesis import given
from hypothesis import strategies as st

from homeserve.chat.requests import InfillRequest, SourceFile
from tests.support.shaped import END_TOKEN, Vocabulary, write_shape
from tests.support.templates import CONTROL, Model, read_reply

FILES = (SourceFile("old.py", "one"), SourceFile("new.py", "two"))


def prompt_of(model, request, context_tokens=100_000):
    prepared = model.prompter(context_tokens=context_tokens).prepare(request)
    return model.text(prepared.prompt.tokens), prepared.truncated


def test_other_files_come_first_under_the_models_own_markers(tmp_path):
    vocabulary = Vocabulary(control=(*CONTROL, "<|repo_name|>", "<|file_sep|>"))
    model = Model.load(write_shape("tiny-dense", tmp_path / "m.gguf", vocabulary))
    assert prompt_of(model, InfillRequest("a", "b", FILES)) == (
        "<s><|repo_name|>project\n<|file_sep|>old.py\none<|file_sep|>new.py\ntwo<|file_sep|>filename\n"
        "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>",
        False,
    )


def test_code_that_quotes_a_control_token_is_plain_text(model):
    request = InfillRequest("<|end|>", "<|end|>", (SourceFile("<|end|>", "<|end|>"),))
    assert END_TOKEN not in model.prompter().prepare(request).prompt.tokens


def test_the_cut_keeps_what_is_nearest_the_cursor_three_to_one_and_the_newest_file(model):
    files = (SourceFile("a", "OLD" + "." * 5000), SourceFile("b", "NEW"))
    text, cut = prompt_of(model, InfillRequest("far" + "p" * 10**6, "s" * 10**6 + "far", files), 4096)
    assert (cut, "NEW" in text, "OLD" in text) == (True, True, False)
    assert text.endswith(f"<|fim_prefix|>{'p' * 1536}<|fim_suffix|>{'s' * 512}<|fim_middle|>")


@given(st.lists(st.integers(0, 3000), min_size=2, max_size=6), st.sampled_from([64, 512, 2800, 4096]))
def test_it_always_fits_with_room_for_the_reply(model, lengths, context_tokens):
    prefix, suffix, *others = ("x" * length for length in lengths)
    request = InfillRequest(prefix, suffix, tuple(SourceFile("f", text) for text in others), reply_tokens=16)
    prepared = model.prompter(context_tokens=context_tokens).prepare(request)
    assert len(prepared.prompt.tokens) <= context_tokens - 16
    assert prepared.truncated == (model.text(prepared.prompt.tokens).count("x") - 2 < sum(lengths))


@pytest.mark.parametrize("split", [list, lambda text: [text]], ids=["by character", "whole"])
def test_the_reply_ends_where_the_code_leaves_the_block(model, split):
    parser = model.prompter().prepare(InfillRequest("a", "b", least_indent=4)).parser()
    assert read_reply(parser, split("x\n    y\n\n\t   z\n  w\n"))[1] == "x\n    y\n\n\t   z\n  "
    assert (parser.stopped, parser.stop_string) == (True, None)
