"""What the history keeps of a request, which is never its text, and how percentiles of those are taken."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from homeserve.values.jobs import RequestClass, RequestKind, Timings

Outcome = Literal["completed", "cancelled", "rejected", "failed"]


@dataclass(frozen=True, slots=True)
class Record:
    arrived_at: float
    """Seconds since the epoch."""
    owner: str
    owner_label: str
    request_class: RequestClass
    outcome: Outcome
    reason: str
    """The finish reason of a completed request, else the error's code."""
    prompt_tokens: int = 0
    output_tokens: int = 0
    total_s: float = 0.0
    timings: Timings = field(default_factory=Timings)
    model: str = ""
    """Empty if it was refused before it had one, or was recorded by a release that served only one."""
    kind: RequestKind = "chat"
    route: str = ""
    """The path that it was sent to."""
    dropped_messages: int = 0
    """How many of the oldest messages were left out so that the chat fitted."""


def percentiles(values: Sequence[float], *percents: int) -> list[float]:
    """Take percentiles of at least one value by linear interpolation, as numpy and vLLM's benchmark do."""
    if len(values) == 1:
        return [values[0]] * len(percents)
    cuts = statistics.quantiles(values, n=100, method="inclusive")
    return [cuts[percent - 1] for percent in percents]
