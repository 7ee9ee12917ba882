"""Steer a grammar-constrained reply out of a repetition loop, by boosting the tokens that close JSON.

A grammar keeps JSON well formed, but cannot make it end: a small model that starts repeating a list item
repeats it up to the token limit, and the app gets nothing it can parse. Capping lists and strings would cut
honest answers short, so only a reply that is exactly repeating itself is steered.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

_LONGEST_PERIOD_TOKENS = 128
_ALLOWED_REPEAT_TOKENS = 48
_ALLOWED_REPEAT_PERIODS = 2
# The boost per repeated token. It is small, so the reply closes where that was likeliest: between items.
_LOGIT_STEP = 0.25

_BRACKETS = ("]", "}", "],", "},", "]}", "}]", "}}", "]]")
_STRING_ENDS = ('"', '",', *(f'"{brackets}' for brackets in _BRACKETS), '<|"|>')


class LoopBreaker:
    def __init__(self, tokenize: Callable[[str], Sequence[int]]) -> None:
        def whole_tokens(texts: Sequence[str]) -> set[int]:
            return {tokens[0] for tokens in map(tokenize, texts) if len(tokens) == 1}

        self._brackets, self._string_ends = whole_tokens(_BRACKETS), whole_tokens(_STRING_ENDS)
        self._recent = np.full(_LONGEST_PERIOD_TOKENS, -1)  # newest first
        # For each period, how many tokens in a row have repeated the one that far back.
        self._repeats = np.zeros(_LONGEST_PERIOD_TOKENS, int)
        periods = np.arange(1, _LONGEST_PERIOD_TOKENS + 1)
        self._allowed_repeats = np.maximum(_ALLOWED_REPEAT_TOKENS, _ALLOWED_REPEAT_PERIODS * periods)

    def accept(self, token: int) -> None:
        self._repeats = (self._repeats + 1) * (self._recent == token)
        self._recent = np.concatenate(([token], self._recent[:-1]))

    def steer(self, logits: NDArray[np.float32]) -> None:
        """Boost the closing tokens if the reply is looping. Those that the grammar masked stay masked."""
        excess = self._repeats - self._allowed_repeats
        index = int(excess.argmax())
        if excess[index] > 0:
            # If the grammar allows many tokens, we are inside a string, where a bracket closes nothing.
            in_string = np.isfinite(logits).mean() > 0.25
            closers = self._string_ends if in_string else self._string_ends | self._brackets
            ways_out = list(closers - set(self._recent[: index + 1].tolist()))
            logits[ways_out] += _LOGIT_STEP * excess[index]
