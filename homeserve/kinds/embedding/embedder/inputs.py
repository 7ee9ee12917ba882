"""Turn a text, or a query and a document, into the tokens that the model was trained on."""

import re
from typing import NamedTuple

import llama_cpp

from homeserve.kinds.embedding.protocol import Input
from homeserve.llama.native.library import Pointer

_AMPLE_CHARACTERS_PER_TOKEN = 16
_HOLES = re.compile(r"(\{query\}|\{document\})")
_QUERY, _DOCUMENT = "{query}", "{document}"


class Encoded(NamedTuple):
    tokens: list[int]
    document_start: int
    was_cut: bool


class InputEncoder:
    def __init__(self, model: Pointer, context_tokens: int, reranks: bool) -> None:
        self._vocab = llama_cpp.llama_model_get_vocab(model)
        self._context_tokens = context_tokens
        self.word_pieces = llama_cpp.llama_vocab_type(self._vocab) == llama_cpp.LLAMA_VOCAB_TYPE_WPM
        self._layout = self._read_layout(model, reranks)
        """The model's own tokens, around the places for the query and the document."""
        self.room_tokens = context_tokens - sum(len(part) for part in self._layout if isinstance(part, list))

    def encode(self, given: Input) -> Encoded:
        """A pair that is too long loses the end of whichever is the longer. The closing marks stay."""
        query, document = self._leading_tokens(given.query), self._leading_tokens(given.text)
        room = self.room_tokens
        kept_query = query[: max(room - len(document), room // 2)]
        texts = {_QUERY: kept_query, _DOCUMENT: document[: room - len(kept_query)]}
        tokens, document_start = list[int](), 0
        for part in self._layout:
            if part == _DOCUMENT:
                document_start = len(tokens)
            tokens += part if isinstance(part, list) else texts[part]
        tokens = tokens[: self._context_tokens] or [max(llama_cpp.llama_vocab_eos(self._vocab), 0)]
        return Encoded(tokens, document_start, len(query) + len(document) > room)

    def _read_layout(self, model: Pointer, reranks: bool) -> list[list[int] | str]:
        if reranks and (template := llama_cpp.llama_model_chat_template(model, b"rerank")):
            parts = _HOLES.split(template.decode(errors="replace"))
            return [part if _HOLES.fullmatch(part) else self._tokenize(part, trusted=True) for part in parts]
        plain, marked = self._tokenize("a"), self._tokenize("a", with_marks=True)
        start = marked.index(plain[0])
        opening, closing = marked[:start], marked[start + len(plain) :]
        if not reranks:
            return [opening, _DOCUMENT, closing]
        # RoBERTa doubles the mark between the two. For BERT, the same flag means its closing mark.
        doubled = llama_cpp.llama_vocab_get_add_sep(self._vocab) and not self.word_pieces
        between = [*closing, llama_cpp.llama_vocab_sep(self._vocab)] if doubled else closing
        return [opening, _QUERY, between, _DOCUMENT, closing]

    def _leading_tokens(self, text: str) -> list[int]:
        """All of them, or more than fit. Megabytes of text are not read for the sake of their first page."""
        characters = _AMPLE_CHARACTERS_PER_TOKEN * self._context_tokens
        while True:
            tokens = self._tokenize(text[:characters]) if text else []
            if characters >= len(text) or len(tokens) > 2 * self._context_tokens:
                return tokens
            characters *= 4

    def _tokenize(self, text: str, *, with_marks: bool = False, trusted: bool = False) -> list[int]:
        """Only trusted text can spell a control token."""
        data = text.encode()
        room = len(data) + 8
        while True:
            tokens = (llama_cpp.llama_token * room)()
            count = llama_cpp.llama_tokenize(self._vocab, data, len(data), tokens, room, with_marks, trusted)
            if count >= 0:
                return list(tokens[:count])
            room = -count
