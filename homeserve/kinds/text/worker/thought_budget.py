"""End a reply's thought once its budget of tokens is spent, so that the answer begins."""

import codecs
from collections import deque
from collections.abc import Callable
from typing import Literal

import numpy as np

from homeserve.kinds.text.worker.sampling import Constraint, Logits
from homeserve.values.jobs import ThoughtBudget


class ThoughtLimiter:
    """A `Constraint` that forces the closing tokens, and otherwise leaves the reply to its grammar, if any.

    It finds thoughts in the reply's text, as the parser does, since a tag can be spelled with any tokens. A
    reply's thoughts share one budget. Once it is spent, another is prevented or else closed at once.
    """

    def __init__(
        self, budget: ThoughtBudget, piece: Callable[[int], bytes], grammar: Constraint | None = None
    ) -> None:
        self._budget = budget
        self._piece = piece
        self._grammar = grammar
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._place: Literal["between", "thought", "answer"] = "thought" if budget.opened else "between"
        self._unread = ""
        self._left_tokens = budget.tokens
        self._closing = deque(budget.closing if budget.opened and not budget.tokens else ())
        self._cut_off = False

    def mask(self, logits: Logits) -> None:
        if self._closing:
            logits[:] = -np.inf
            logits[self._closing[0]] = 0  # even if `logit_bias` has banned it
        elif self._grammar:
            self._grammar.mask(logits)
        elif self._cut_off and self._place == "between" and self._budget.reopening is not None:
            logits[self._budget.reopening] = -np.inf

    def accept(self, token: int) -> None:
        if self._grammar:
            self._grammar.accept(token)
        self._left_tokens -= self._place == "thought"
        text = self._decoder.decode(self._piece(token))
        self._read(text)
        if self._closing:
            self._closing.popleft()
            self._cut_off = True
        elif self._place == "thought" and self._left_tokens <= 0 and self._can_break_after(text):
            self._closing.extend(self._budget.closing)

    def forced_token(self) -> int | None:
        if self._closing:
            return self._closing[0]
        return self._grammar.forced_token() if self._grammar else None

    def count_allowed(self, tokens: list[int]) -> int:
        return self._grammar.count_allowed(tokens) if self._grammar else len(tokens)

    def _read(self, text: str) -> None:
        """Follow the reply into and out of thoughts. A tag that an answer merely quotes opens none."""
        opener, closer, header = self._budget.opener, self._budget.closer, self._budget.header
        text = self._unread + text
        while True:
            if self._place == "between":
                text = text.lstrip()
                tags = [tag for tag in (header, opener, closer) if tag]
                if any(tag.startswith(text) and tag != text for tag in tags):
                    break
                if tag := next((tag for tag in tags if text.startswith(tag)), None):
                    self._place, text = "thought" if tag == opener else "between", text.removeprefix(tag)
                else:
                    self._place = "answer"
            elif closer in text and (self._place == "thought" or header):
                self._place, text = "between", text.partition(closer)[2]
            else:
                text = text[-len(closer) :]
                break
        self._unread = text

    def _can_break_after(self, text: str) -> bool:
        """Whether the thought can be closed here: not inside a character, or inside a closing tag."""
        closer, (pending_bytes, _) = self._budget.closer, self._decoder.getstate()
        if pending_bytes and "\ufffd" not in text:  # bytes that are not UTF-8 may never make a character
            return False
        begun = self._unread.endswith(tuple(closer[:length] for length in range(1, len(closer))))
        return not begun or -self._left_tokens >= len(closer)
