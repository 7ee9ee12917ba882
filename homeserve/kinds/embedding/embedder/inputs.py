"""Turn a text, or a query and a document, into the tokens that the model was trained on."""

import re
from typing import NamedTuple

from homeserve.kinds.embedding.embedder.word_pieces import WordPieces
from homeserve.kinds.embedding.protocol import Input
from homeserve.llama.native.vocabulary import LlamaVocab

_AMPLE_CHARACTERS_PER_TOKEN = 16
_PLACEHOLDERS = re.compile(r"(\{query\}|\{document\})")
_QUERY, _DOCUMENT = "{query}", "{document}"


class Encoded(NamedTuple):
    tokens: list[int]
    document_start: int
    was_cut: bool


class InputEncoder:
    def __init__(self, vocab: LlamaVocab, context_tokens: int, reranks: bool) -> None:
        self._vocab = vocab
        self._tokenize = WordPieces(vocab).tokenize if vocab.word_pieces else vocab.tokenize
        self._context_tokens = context_tokens
        self._layout = self._read_layout(reranks)
        """The fixed tokens of each input, with placeholders for the query and the document."""
        self.room_tokens = context_tokens - sum(len(part) for part in self._layout if isinstance(part, list))

    def encode(self, given: Input) -> Encoded:
        """Tokenize an input. If it is too long, the longer of query and document loses its end."""
        query, document = self._leading_tokens(given.query), self._leading_tokens(given.text)
        room = self.room_tokens
        kept_query = query[: max(room - len(document), room // 2)]
        texts = {_QUERY: kept_query, _DOCUMENT: document[: room - len(kept_query)]}
        tokens, document_start = list[int](), 0
        for part in self._layout:
            if part == _DOCUMENT:
                document_start = len(tokens)
            tokens += part if isinstance(part, list) else texts[part]
        tokens = tokens[: self._context_tokens] or [max(self._vocab.eos, 0)]
        return Encoded(tokens, document_start, len(query) + len(document) > room)

    def _read_layout(self, reranks: bool) -> list[list[int] | str]:
        vocab = self._vocab
        if reranks and (template := vocab.template(b"rerank")):
            parts = _PLACEHOLDERS.split(template)
            return [
                part if _PLACEHOLDERS.fullmatch(part) else vocab.tokenize(part, trusted=True)
                for part in parts
            ]
        plain, marked = vocab.tokenize("a"), vocab.tokenize("a", with_marks=True)
        start = marked.index(plain[0])
        opening, closing = marked[:start], marked[start + len(plain) :]
        if not reranks:
            return [opening, _DOCUMENT, closing]
        # RoBERTa has two separators between query and document. BERT sets the same flag, but has one.
        doubled = vocab.adds_separator and not vocab.word_pieces
        between = [*closing, vocab.separator] if doubled else closing
        return [opening, _QUERY, between, _DOCUMENT, closing]

    def _leading_tokens(self, text: str) -> list[int]:
        """Tokenize the text, or only enough of its start to overfill the context if it is very long."""
        characters = _AMPLE_CHARACTERS_PER_TOKEN * self._context_tokens
        while True:
            tokens = self._tokenize(text[:characters]) if text else []
            if characters >= len(text) or len(tokens) > 2 * self._context_tokens:
                return tokens
            characters *= 4
