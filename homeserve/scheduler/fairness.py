"""Share by tokens served, with the virtual token counter of Sheng and others' VTC."""

from collections import Counter

from homeserve.values.jobs import Job, RequestClass

OUTPUT_TOKEN_WEIGHT = 2
"""A reply token counts as this many prompt tokens."""

_Account = tuple[RequestClass, str]


def _account(job: Job) -> _Account:
    return job.request_class, job.owner.id


class TokenCounters:
    """Tokens served per owner and class, as in Sheng and others' virtual token counter. Lowest goes next."""

    def __init__(self) -> None:
        self._served: dict[_Account, float] = {}
        self._open: Counter[_Account] = Counter()

    def served(self, job: Job) -> float:
        return self._served[_account(job)]

    def charge(self, job: Job, tokens: int) -> None:
        self._served[_account(job)] += tokens / job.owner.weight

    def join(self, job: Job) -> None:
        """Count a new request. A returning owner starts at the lowest active counter: idling earns nothing."""
        account = _account(job)
        if account not in self._open:
            rivals = [self._served[other] for other in self._open if other[0] == job.request_class]
            floor = min(rivals, default=float("inf"))
            # Forget the absent owners whose counters are below that. Those who used more than their share
            # keep theirs.
            self._served = {
                other: served
                for other, served in self._served.items()
                if other[0] != job.request_class or served >= floor
            }
            self._served.setdefault(account, floor if rivals else 0.0)
        self._open[account] += 1

    def leave(self, job: Job) -> None:
        self._open -= Counter([_account(job)])
