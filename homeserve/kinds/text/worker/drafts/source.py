"""The interface of a source of drafts, and the acceptance rates that each keeps."""

from collections.abc import Hashable
from typing import Protocol

from homeserve.scheduler.drafts import Offer
from homeserve.scheduler.request import Request

_PRIOR_TRIES = 4


class DraftSource(Protocol):
    name: str

    def offer(self, request: Request) -> Offer | None:
        """Say how likely a draft is to be accepted, and its cost. Called for each reply in each step."""

    def draft(self, wanted: dict[str, int]) -> dict[str, list[int]]:
        """Draft up to the wanted number of tokens for each request that it has just made an offer for."""

    def forget(self, request_id: str) -> None: ...


class Acceptance:
    """A moving average of how often drafted tokens are accepted, for each kind of token."""

    def __init__(self, remembered_tries: int = 24) -> None:
        self._remembered_tries = remembered_tries
        self._seen: dict[Hashable, tuple[float, int]] = {}

    def chance(self, kind: Hashable, prior: float) -> float:
        return self._seen.get(kind, (prior,))[0]

    def record(self, kind: Hashable, prior: float, outcome: float, weight: float = 1.0) -> None:
        chance, tries = self._seen.get(kind, (prior, _PRIOR_TRIES))
        tries = min(tries + 1, self._remembered_tries)
        self._seen[kind] = chance + weight * (outcome - chance) / tries, tries
