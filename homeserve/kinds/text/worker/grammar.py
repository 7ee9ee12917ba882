"""Constrain a reply to an llguidance grammar."""

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from homeserve.chat.repetition import LoopBreaker
from homeserve.kinds.text.worker.sampling import Logits, SamplingError


class GrammarError(SamplingError):
    """The grammar cannot be compiled, or has led the reply to a dead end."""


class GrammarConstraint:
    """A `Constraint` that follows one reply through its grammar."""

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
        """The next token, if the mask allows only one. Sampling uses the same mask, so it would agree."""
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
