"""Share by tokens served, with the virtual token counter of Sheng and others' VTC."""

from collections import Counter

from homeserve.values.jobs import Job, RequestClass

OUTPUT_TOKEN_WEIGHT = 2
"""A reply token counts as this many prompt tokens."""

_Account = tuple[RequestClass, str]


def _account(job: Job) -> _Account:
    return job.request_class, job.owner.id


class TokenCounters:
    """One counter for each owner in each class. Whoever has the lowest is next."""

    def __init__(self) -> None:
        self._served: dict[_Account, float] = {}
        self._open: Counter[_Account] = Counter()

    def served(self, job: Job) -> float:
        return self._served[_account(job)]

    def charge(self, job: Job, tokens: int) -> None:
        self._served[_account(job)] += tokens / job.owner.weight

    def join(self, job: Job) -> None:
        """An owner who was away starts level with the least served: time away earns no credit."""
        account = _account(job)
        if account not in self._open:
            rivals = [self._served[other] for other in self._open if other[0] == job.request_class]
            floor = min(rivals, default=float("inf"))
            # Only an absent owner's debt is worth remembering, and only while someone could be owed it.
            self._served = {
                other: served
                for other, served in self._served.items()
                if other[0] != job.request_class or served >= floor
            }
            self._served.setdefault(account, floor if rivals else 0.0)
        self._open[account] += 1

    def leave(self, job: Job) -> None:
        self._open -= Counter([_account(job)])
