"""What is remembered of a request: its shape and its timings, never its text."""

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
    """The oldest ones, left out so that the chat fitted."""
