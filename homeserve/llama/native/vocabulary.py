"""A model's vocabulary, as llama.cpp reads it."""

import ctypes
import functools
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import llama_cpp

from homeserve.chat.vocabulary import Vocabulary
from homeserve.llama.native.library import Handle, Pointer, unbound
from homeserve.values.errors import HomeserveError

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_NO_TOKEN = -1
_PIECE_BYTES = 1024


class LlamaVocab:
    def __init__(self, model: Pointer) -> None:
        self._model = model
        vocab = self._vocab = llama_cpp.llama_model_get_vocab(model)
        self.size: int = llama_cpp.llama_vocab_n_tokens(vocab)
        self.eos: int = llama_cpp.llama_vocab_eos(vocab)
        self.reads_text: bool = llama_cpp.llama_vocab_type(vocab) != llama_cpp.LLAMA_VOCAB_TYPE_NONE
        self.word_pieces: bool = llama_cpp.llama_vocab_type(vocab) == llama_cpp.LLAMA_VOCAB_TYPE_WPM
        self.separator: int = llama_cpp.llama_vocab_sep(vocab)
        self.adds_separator: bool = llama_cpp.llama_vocab_get_add_sep(vocab)

    def tokenize(self, text: str, *, with_marks: bool = False, trusted: bool = False) -> list[int]:
        """Tokenize text. `with_marks` adds BOS and EOS. Only `trusted` text can hold control tokens."""
        data = text.encode()
        room = len(data) + 8
        while True:
            tokens = (llama_cpp.llama_token * room)()
            count = llama_cpp.llama_tokenize(self._vocab, data, len(data), tokens, room, with_marks, trusted)
            if count >= 0:
                return list(tokens[:count])
            room = -count

    def piece(self, token: int) -> bytes:
        """The bytes that the token adds to a reply."""
        buffer = ctypes.create_string_buffer(_PIECE_BYTES)
        length = llama_cpp.llama_token_to_piece(self._vocab, token, buffer, _PIECE_BYTES, 0, True)
        return buffer.raw[: max(length, 0)]

    def spelling(self, token: int) -> str:
        """The token as the model's file lists it."""
        text = b"" if token == _NO_TOKEN else llama_cpp.llama_vocab_get_text(self._vocab, token)
        return text.decode(errors="replace")

    def template(self, name: bytes | None = None) -> str:
        """The chat template of this name in the model's file, or "" if there is none."""
        return (llama_cpp.llama_model_chat_template(self._model, name) or b"").decode(errors="replace")

    def end_tokens(self) -> list[int]:
        """Every token that ends a reply, the model's main one first."""
        found = [token for token in range(self.size) if llama_cpp.llama_vocab_is_eog(self._vocab, token)]
        return sorted(found, key=lambda token: token != self.eos)

    def suppressed_tokens(self) -> list[int]:
        """The tokens that the model's file says must never be written, such as its markers for pictures."""
        count, int32s = ctypes.c_int32(), ctypes.POINTER(ctypes.c_int32)
        tokens = unbound("llama_vocab_get_suppress_tokens", int32s, Handle, int32s)(self._vocab, count)
        return list(tokens[: count.value])

    def for_grammars(self) -> "LLTokenizer":
        """Build llguidance's tokenizer. That takes about a second on a large vocabulary, so keep it."""
        from llguidance.llamacpp import lltokenizer_from_vocab  # an embedder never needs it

        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return lltokenizer_from_vocab(self._vocab, eos_token=self.end_tokens() or None)

    def for_prompts(self) -> Vocabulary:
        """Gather what is needed to turn a chat into tokens."""

        def optional(token: int) -> int | None:
            return None if token == _NO_TOKEN else token

        vocab, control, added = self._vocab, {}, {}
        for token in range(self.size):
            kind = llama_cpp.llama_vocab_get_attr(vocab, token)
            if kind & (llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN):
                control[self.spelling(token)] = token
            elif kind & llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED and self.spelling(token):
                added[self.spelling(token)] = token
        bos = llama_cpp.llama_vocab_bos(vocab)
        prefix, suffix = llama_cpp.llama_vocab_fim_pre(vocab), llama_cpp.llama_vocab_fim_suf(vocab)
        gap = (prefix, suffix, llama_cpp.llama_vocab_fim_mid(vocab))
        return Vocabulary(
            self.size,
            functools.partial(self.tokenize, trusted=True),
            control,
            added,
            bos=optional(bos),
            adds_bos=llama_cpp.llama_vocab_get_add_bos(vocab),
            adds_space=self.piece(self.tokenize("a")[0]).startswith(b" "),
            bos_text=self.spelling(bos),
            eos_text=self.spelling(self.eos),
            fill_in_middle=None if _NO_TOKEN in gap else gap,
            repository_token=optional(llama_cpp.llama_vocab_fim_rep(vocab)),
            file_token=optional(llama_cpp.llama_vocab_fim_sep(vocab)),
        )


def load_grammar_tokenizer(model_path: Path) -> "LLTokenizer":
    """Read the vocabulary again, for llguidance. It uses no device, so weights load meanwhile."""
    params, no_devices = llama_cpp.llama_model_default_params(), (Handle * 1)()
    params.vocab_only, params.devices = True, ctypes.addressof(no_devices)
    if not (model := llama_cpp.llama_model_load_from_file(bytes(model_path), params)):
        raise HomeserveError(
            f"llama.cpp cannot read the vocabulary in {model_path}. Download the file again."
        )
    return LlamaVocab(model).for_grammars()
