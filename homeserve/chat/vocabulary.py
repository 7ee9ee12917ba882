"""Tokenize prompts so that only the template, and never a client's text, can produce a control token.

Before rendering, `Encoder.escape` puts a break inside any control-token text that a client sent. The rendered
prompt is then tokenized in pieces, from break to break, so that text is never seen whole. With no such text
there is no break, and the prompt is tokenized as one string.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, TypeVar, cast

from homeserve.chat.pictures import MARK, tokens_of

T = TypeVar("T")

# A lone surrogate. `valid_unicode` removes those from clients' text first, so any that appears is ours.
_BREAK = "\udb7f"
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Vocabulary:
    size: int
    tokenize: Callable[[str], list[int]]
    """Reads control-token text as control tokens, and adds no BOS."""
    control: Mapping[str, int]
    """Tokens that structure a conversation."""
    added: Mapping[str, int]
    """Other tokens that are matched before any text is: `<think>`, but also `<table>` or a run of spaces."""
    bos: int | None = None
    adds_bos: bool = False
    adds_space: bool = False
    """The tokenizer puts a space before any text."""
    bos_text: str = ""
    eos_text: str = ""
    fill_in_middle: tuple[int, int, int] | None = None
    """The prefix, suffix and middle tokens."""
    repository_token: int | None = None
    file_token: int | None = None
    """The tokens that come before a repository's name and a file's name in a code prompt."""

    def tags(self) -> dict[str, int]:
        """The tokens that llguidance never matches as text."""
        return {**{k: v for k, v in self.added.items() if k[0] == "<" and k[-1] == ">"}, **self.control}


def valid_unicode(text: str) -> str:
    """Replace lone surrogates, which JSON can carry and UTF-8 cannot, as when an emoji is cut in two."""
    return _SURROGATE.sub("\ufffd", text)


def common_length(ours: Sequence[object], theirs: Sequence[object]) -> int:
    """The length of the common prefix of two texts or token lists."""
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(ours), len(theirs)))


def map_strings(value: T, change: Callable[[str], str]) -> T:
    """A copy of nested dataclasses and containers, with every string and key changed."""
    result: Any = value
    if isinstance(value, str):
        result = change(value)
    elif isinstance(value, dict):
        result = {map_strings(key, change): map_strings(item, change) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        result = type(value)(map_strings(item, change) for item in value)
    elif is_dataclass(value) and not isinstance(value, type):
        result = replace(
            value, **{f.name: map_strings(getattr(value, f.name), change) for f in fields(value)}
        )
    return cast(T, result)


class Encoder:
    def __init__(self, vocabulary: Vocabulary, markup: Collection[str]) -> None:
        """Protect the control tokens, and any added token that looks like one or appears in `markup`."""
        self._vocabulary = vocabulary
        tags = (text for text in vocabulary.added if text[0] in "<[｜" and text[-1] in ">]｜")
        structural = {tag for tag in tags if "|" in tag or "｜" in tag or any(tag in text for text in markup)}
        self._reserved = {text for text in (*vocabulary.control, *structural) if len(text) > 1}
        self._lengths = sorted({len(text) for text in self._reserved})
        starts = sorted({f"{re.escape(text[0])}(?={re.escape(text[1])})" for text in self._reserved})
        self._candidate = re.compile("|".join(starts) or "(?!)")

    def escape(self, value: T) -> T:
        """Break up control-token text in every string of `value`, which must have passed `valid_unicode`."""
        return map_strings(value, lambda text: self._candidate.sub(self._broken, text))

    def _broken(self, first: re.Match[str]) -> str:
        text, start = first.string, first.start()
        reserved = any(text[start : start + length] in self._reserved for length in self._lengths)
        return first[0] + _BREAK if reserved else first[0]

    def encode(self, text: str, *, continuing: bool = False) -> list[int]:
        first, *rest = MARK.split(text)
        tokens = self._encode_text(first, continuing=continuing)
        for spelling, after in zip(rest[::2], rest[1::2], strict=True):
            tokens += tokens_of(spelling) + self._encode_text(after, continuing=True)
        return tokens

    def _encode_text(self, text: str, *, continuing: bool) -> list[int]:
        # A template that prints a whole dict or list gets Python's escaped spelling of the break.
        first, *rest = text.replace(ascii(_BREAK)[1:-1], _BREAK).split(_BREAK)
        tokens = self._continuation(first) if continuing else self._vocabulary.tokenize(valid_unicode(first))
        for piece in rest:
            tokens += self._continuation(piece)
        return tokens

    def _continuation(self, text: str) -> list[int]:
        """Tokenizes text that follows other text, and so must not gain a leading space."""
        tokenize, text = self._vocabulary.tokenize, valid_unicode(text)
        if self._vocabulary.adds_space:
            lead, tokens = tokenize("\n"), tokenize("\n" + text)
            if tokens[: len(lead)] == lead:
                return tokens[len(lead) :]
        return tokenize(text)

    def encode_prompt(self, text: str) -> list[int]:
        if self._vocabulary.bos_text and text.lstrip().startswith(self._vocabulary.bos_text):
            text = text.lstrip()
        return self.with_one_bos(self.encode(text))

    def with_one_bos(self, tokens: list[int]) -> list[int]:
        """Make the tokens start with exactly one BOS, if they have any or the model wants one."""
        bos = self._vocabulary.bos
        written = next((index for index, token in enumerate(tokens) if token != bos), len(tokens))
        if bos is None or not (written or self._vocabulary.adds_bos):
            return tokens
        return [bos, *tokens[written:]]
