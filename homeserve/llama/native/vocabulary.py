"""Read a model's vocabulary."""

import ctypes
import warnings
from pathlib import Path

import llama_cpp
from llguidance import LLTokenizer
from llguidance.llamacpp import lltokenizer_from_vocab

from homeserve.llama.native.library import Handle, Pointer, unbound
from homeserve.values.errors import HomeserveError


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
