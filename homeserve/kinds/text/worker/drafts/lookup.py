"""N-gram lookup: find the last tokens in the request or its owner's replies, and copy what follows."""

import math
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from homeserve.kinds.text.worker.drafts.source import Acceptance
from homeserve.scheduler.drafts import LEAST_ODDS, Offer
from homeserve.scheduler.request import Request

_MOST_TOKENS = 31
_LONGEST_MATCH = 16
# Initial acceptance rates for matches of 1, 2, 3 to 4, 5 to 8, 9 to 16, and more tokens.
_PRIORS = (0.2, 0.35, 0.5, 0.7, 0.85, 0.9)
_OWNERS, _OWNER_TOKENS = 64, 8192
_OWNER_TRIES = 200  # an owner's acceptance rate averages about this many tokens, several replies' worth
_LEANING_RATE = 0.25
_SUREST = 0.99
_BORDER = -1  # a token that separates texts

_Kind = tuple[int, bool]
"""A kind of match: its length as an index of `_PRIORS`, and whether an equal match continued differently."""


@dataclass(slots=True)
class _Owner:
    """One owner's replies and acceptance rates. Sharing them would leak the replies through timing."""

    replies: list[int] = field(default_factory=list)
    acceptance: Acceptance = field(default_factory=lambda: Acceptance(_OWNER_TRIES))


@dataclass(slots=True)
class _Text:
    request: Request
    owner: _Owner
    tokens: NDArray[np.int64]
    """The owner's earlier replies, then the request's tokens from `start` on, with room for the rest."""
    start: int
    known: int = 0
    """How many of the request's tokens have been copied in."""
    guess: list[int] = field(default_factory=list)
    matched: int = 0
    """The length of the match that the guess follows."""
    disputed: bool = False
    """Whether another match of that length continued differently."""
    leaning: float = 0.0
    """How much likelier this reply's drafts are to be accepted than its owner's usually are, in log odds."""

    def kinds(self) -> Iterator[_Kind]:
        """Yield the kind of match for each token of the guess. Each token lengthens the match by one."""
        for length in range(self.matched, self.matched + len(self.guess)):
            yield min((length - 1).bit_length(), len(_PRIORS) - 1), self.disputed and length == self.matched

    def chance(self, kind: _Kind) -> float:
        usual = min(max(self.owner.acceptance.chance(kind, _PRIORS[kind[0]]), 1 - _SUREST), _SUREST)
        return usual / (usual + (1 - usual) * math.exp(-self.leaning))

    def learn(self, written: list[int]) -> None:
        """Update the rates by comparing the last guess with what was written, even if it was not used."""
        for guessed, kind, token in zip(self.guess, self.kinds(), written, strict=False):
            self.leaning += _LEANING_RATE * ((guessed == token) - self.chance(kind))
            self.owner.acceptance.record(kind, _PRIORS[kind[0]], guessed == token)
            if guessed != token:
                break


class Lookup:
    name = "lookup"

    def __init__(self) -> None:
        self._owners: OrderedDict[str, _Owner] = OrderedDict()
        self._texts: dict[str, _Text] = {}

    def offer(self, request: Request) -> Offer | None:
        text = self._texts.get(request.job.id) or self._begin(request)
        text.learn(new := request.tokens[text.known :])
        end = text.start + len(request.tokens)
        text.tokens[text.start + text.known : end], text.known = new, len(request.tokens)
        text.guess, text.matched, text.disputed = _continuation(text.tokens[:end])
        odds, chance = [], 1.0
        for kind in text.kinds():
            if (chance := chance * text.chance(kind)) < LEAST_ODDS:
                break
            odds.append(chance)
        return Offer(self.name, odds) if odds else None

    def draft(self, wanted: dict[str, int]) -> dict[str, list[int]]:
        return {request_id: self._texts[request_id].guess[:count] for request_id, count in wanted.items()}

    def forget(self, request_id: str) -> None:
        if text := self._texts.pop(request_id, None):
            text.learn([*text.request.tokens[text.known :], _BORDER])  # a guess past the end was wrong
            reply = text.request.tokens[len(text.request.job.prompt.tokens) :]
            text.owner.replies = [*text.owner.replies, *reply, _BORDER][-_OWNER_TOKENS:]

    def _begin(self, request: Request) -> _Text:
        owner = self._owners.pop(request.job.owner.id, None) or _Owner()
        self._owners[request.job.owner.id] = owner
        if len(self._owners) > _OWNERS:
            self._owners.popitem(last=False)
        start = _LONGEST_MATCH + len(owner.replies)
        tokens = np.full(start + request.limit_tokens, _BORDER, np.int64)
        tokens[_LONGEST_MATCH:start] = owner.replies
        text = self._texts[request.job.id] = _Text(request, owner, tokens, start)
        return text


def _continuation(tokens: NDArray[np.int64]) -> tuple[list[int], int, bool]:
    """Return what follows the longest match of the last tokens, its length, and whether matches differ."""
    [ends] = (tokens[:-1] == tokens[-1]).nonzero()
    if not len(ends):
        return [], 0, False
    matched = 1
    while matched < _LONGEST_MATCH and len(longer := ends[tokens[ends - matched] == tokens[-1 - matched]]):
        ends, matched = longer, matched + 1
    ends = ends[::-1][:_LONGEST_MATCH]
    followers = tokens[ends + 1].tolist()
    votes = Counter(followers)
    # The latest match with the commonest next token.
    first = ends[followers.index(votes.most_common(1)[0][0])] + 1
    guess: list[int] = tokens[first : first + _MOST_TOKENS].tolist()
    return guess[: next((at for at, token in enumerate(guess) if token < 0), None)], matched, len(votes) > 1
