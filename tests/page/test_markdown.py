"""Markdown into plain data, piece by piece."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from homeserve.api.page import markdown
from homeserve.api.page.markdown import IncrementalMarkdown

LINES = (
    *("", "", "Some **bold** words", "more *text*", "# Title", "#hashtag", "---", "> quoted", "    indented"),
    *("- item", "  - inner", "* other", "1. first", "2. second", "   continued", "10 apples"),
    *("```py", "```", "   ```", "~~~", "| a | b |", "|---|--:|", "| 1 | 2 |", "$$", r"x^2 \le 4"),
    "[1]: http://example.org",
)


def streamed(pieces):
    """Applies the patches as the page does."""
    document, blocks = IncrementalMarkdown(), []
    for piece, final in [*((piece, False) for piece in pieces), ("", True)]:
        patch = document.extend(piece, final=final)
        if patch.kept_parts:
            blocks[patch.kept_blocks][2][patch.kept_parts :] = patch.blocks[0][2]
            blocks[patch.kept_blocks + 1 :] = patch.blocks[1:]
        else:
            blocks[patch.kept_blocks :] = patch.blocks
    return blocks


def whole(text):
    return IncrementalMarkdown().extend(text, final=True).blocks


def cut(text, size):
    return [text[start : start + size] for start in range(0, len(text), size)]


def inline(text):
    ((_, _, children),) = whole(text)
    return children


@settings(max_examples=200)
@given(st.lists(st.sampled_from(LINES), max_size=16), st.sampled_from(["\n", "\r\n"]), st.integers(1, 30))
def test_a_streamed_reply_ends_as_if_it_had_come_whole(lines, newline, size):
    assert streamed(cut(newline.join(lines), size)) == whole("\n".join(lines))


@pytest.mark.parametrize(
    ("opening", "part"),
    [
        ("", "A paragraph of a few words.\n\n"),
        ("", "- An item\n  - and one inside it\n"),
        ("```python\n", "print('a line of code')\n\n"),
        ("| a | b |\n| - | - |\n", "| a cell | another |\n"),
    ],
)
def test_the_work_grows_only_as_the_reply_does(opening, part, monkeypatch):
    parsed, parse = [], markdown._parse
    monkeypatch.setattr(markdown, "_parse", lambda source: parsed.append(len(source)) or parse(source))
    text = opening + part * 100
    assert streamed(cut(text, 20)) == whole(text)
    assert max(parsed[:-1]) < len(opening) + 4 * len(part) + 20


def test_half_written_marks_do_not_show():
    document = IncrementalMarkdown()
    assert document.extend("You need:\n-").blocks == [["p", {}, ["You need:"]]]
    item = document.extend(" two **lee").blocks[1][2][0]
    assert item == ["li", {}, [["p", {}, ["two ", ["strong", {}, ["lee"]]]]]]


def test_markup_stays_text_and_only_web_addresses_become_links():
    assert inline("<img src=x onerror=alert(1)>") == ["<img src=x onerror=alert(1)>"]
    assert inline("![a cat](http://cats.test/1.png)") == [
        ["a", {"href": "http://cats.test/1.png"}, ["a cat"]]
    ]
    assert inline("https://example.org or setup.py")[1:] == [" or setup.py"]
    for address in (
        "javascript:alert(1)",
        "data:image/png;base64,AAAA",
        "/requests/1",
        "//cats.test",
        "tel:1",
    ):
        assert "href" not in json.dumps(whole(f"[a]({address}) ![b]({address})"))


def test_a_cell_may_have_several_lines():
    ((_, _, [(_, _, [cell])]),) = whole("| a |\n| -: |\n| one<br>two |")
    assert cell == ["td", {"align": "right"}, ["one", ["br", {}, []], "two"]]


@pytest.mark.parametrize(
    "text", [r"$\rightarrow$", r"\(\rightarrow\)", "$$\n\\rightarrow\n$$", r"\[\rightarrow\]"]
)
def test_a_formula_becomes_mathml(text):
    ((tag, _, children),) = inline(text)
    assert (tag, children) == ("math", [["mrow", {}, [["mo", {}, ["→"]]]]])


@pytest.mark.parametrize(
    "text",
    [
        *("It costs $5 or $6.", "From $5-$10", "Between 5$ and 6$", "Copy $HOME/$USER", "US$5, or A$7"),
        *(r"$x^$", r"$\def\a{\a\a}\a$", "$" + "{" * 200 + "x" + "}" * 200 + "$"),
    ],
)
def test_prices_and_broken_formulas_stay_as_written(text):
    assert inline(text) == [text]


@pytest.mark.parametrize(
    "text", ["*" * 3000 + "a" + "*" * 3000, "> " * 3000 + "a", "![" * 99 + "a" + "](b)" * 99]
)
def test_deep_nesting_is_flattened(text):
    assert json.dumps(whole(text)).count("{}") < 30
