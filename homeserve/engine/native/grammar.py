"""Hold a reply to an llguidance grammar."""

import ctypes
import warnings
from pathlib import Path

import llama_cpp
import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.llamacpp import lltokenizer_from_vocab
from numpy.typing import NDArray

from homeserve.chat.repetition import LoopBreaker
from homeserve.engine.native.library import Handle, Pointer, unbound
from homeserve.engine.worker.sampling import Logits, SamplingError
from homeserve.values.errors import HomeserveError


class GrammarError(SamplingError):
    """The grammar cannot be compiled, or has led the reply to a dead end."""


def end_tokens(vocab: Pointer) -> list[int]:
    """Every token that ends a reply, the model's main one first."""
    size, main = llama_cpp.llama_vocab_n_tokens(vocab), llama_cpp.llama_vocab_eos(vocab)
    found = [token for token in range(size) if llama_cpp.llama_vocab_is_eog(vocab, token)]
    return sorted(found, key=lambda token: token != main)


def suppressed_tokens(vocab: Pointer) -> list[int]:
    """The tokens that the model's file says must never be written, such as its markers for pictures."""
    count, int32s = ctypes.c_int32(), ctypes.POINTER(ctypes.c_int32)
    tokens = unbound("llama_vocab_get_suppress_tokens", int32s, Handle, int32s)(vocab, count)
    return list(tokens[: count.value])


def ll_tokenizer(vocab: Pointer) -> LLTokenizer:
    """This takes about a second on a large vocabulary: keep the result."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        return lltokenizer_from_vocab(vocab, eos_token=end_tokens(vocab) or None)


def load_ll_tokenizer(model_path: Path) -> LLTokenizer:
    """Build the tokenizer on a vocabulary of its own. It touches no device, so weights can load meanwhile."""
    params, no_devices = llama_cpp.llama_model_default_params(), (Handle * 1)()
    params.vocab_only, params.devices = True, ctypes.addressof(no_devices)
    if not (model := llama_cpp.llama_model_load_from_file(bytes(model_path), params)):
        raise HomeserveError(
            f"llama.cpp cannot read the vocabulary in {model_path}. Download the file again."
        )
    return ll_tokenizer(llama_cpp.llama_model_get_vocab(model))


class GrammarConstraint:
    """One reply's place in its grammar."""

    def __init__(self, tokenizer: LLTokenizer, grammar: str) -> None:
        self._matcher = LLMatcher(tokenizer, grammar, log_level=0)
        self._loops = LoopBreaker(tokenizer.tokenize_str)
        self._allowed: NDArray[np.uint8] | None = None
        self._check()

    def mask(self, logits: Logits) -> None:
        logits[np.unpackbits(self._bits(), count=len(logits), bitorder="little") == 0] = -np.inf
        self._loops.steer(logits)

    def accept(self, token: int) -> None:
        self._allowed = None
        self._matcher.consume_token(token)
        self._loops.accept(token)
        self._check()

    def forced_token(self) -> int | None:
        """By the very mask that sampling would use, so the reply cannot differ."""
        bits = self._bits()
        if np.count_nonzero(bits) != 1 or (byte := int(bits[at := int(bits.argmax())])).bit_count() != 1:
            return None
        return 8 * at + byte.bit_length() - 1

    def count_allowed(self, tokens: list[int]) -> int:
        return int(self._matcher.validate_tokens(tokens))

    def _bits(self) -> NDArray[np.uint8]:
        if self._allowed is None:
            self._allowed = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
            self._check()
        return self._allowed

    def _check(self) -> None:
        if self._matcher.is_error():
            # llguidance's later lines quote the reply so far, which must not reach a log.
            raise GrammarError(self._matcher.get_error().partition("\n")[0])
