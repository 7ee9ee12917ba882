"""What every source of drafts has in common."""

from collections.abc import Hashable
from typing import Protocol

from homeserve.scheduler.drafts import Offer
from homeserve.scheduler.request import Request

_PRIOR_TRIES = 4


class DraftSource(Protocol):
    name: str

    def offer(self, request: Request) -> Offer | None:
        """Cheap: it is asked for every reply in every step."""

    def draft(self, wanted: dict[str, int]) -> dict[str, list[int]]:
        """For requests that it has just made offers for, at most so many tokens each."""

    def forget(self, request_id: str) -> None: ...


class Acceptance:
    """How often a drafted token of each kind has lately been right."""

    def __init__(self, remembered_tries: int = 24) -> None:
        self._remembered_tries = remembered_tries
        self._seen: dict[Hashable, tuple[float, int]] = {}

    def chance(self, kind: Hashable, prior: float) -> float:
        return self._seen.get(kind, (prior,))[0]

    def record(self, kind: Hashable, prior: float, outcome: float, weight: float = 1.0) -> None:
        chance, tries = self._seen.get(kind, (prior, _PRIOR_TRIES))
        tries = min(tries + 1, self._remembered_tries)
        self._seen[kind] = chance + weight * (outcome - chance) / tries, tries
