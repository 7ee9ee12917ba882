"""What a replay aims for: the `objective:` block of a profile."""

from typing import Literal

from pydantic import Field

from homeserve.config.documents import Document
from homeserve.config.profiles import profile_path
from homeserve.config.settings import Section
from homeserve.config.units import Count, Number, Proportion, Seconds, Tokens


class Objective(Section):
    prefer: Literal["reply_speed", "latency", "throughput", "headroom"]
    start_slots: Count = Field(ge=1)
    """The slots to take, unless others do better by more than the noise."""
    context_tokens: Tokens = Field(ge=16)
    """The context to give, if it fits and this box can read it in time."""
    least_context_tokens: Tokens = Field(ge=16)
    """Neither a further slot nor a shorter worst case is worth a context below this."""
    worst_case_s: Seconds = Field(600, gt=0)
    """The pool, and with it the context, is no more than this box reads in this time."""
    requests_per_minute: Number = Field(20, gt=0)
    """In a busy spell. On a box too slow for that, people are taken to ask less often."""
    target_slack: Number = Field(1, ge=1)
    """A p95 may be this many times its class's target."""
    reading_tokens_per_s: Number = Field(5, gt=0)
    step_s: Seconds | None = Field(None, gt=0)
    """The longest that a new request should wait for a full step to end. None keeps the step size as set."""
    least_gain: Proportion = Field(0.05, ge=0)
    """A smaller gain is noise, however steady the box seems."""


def load_objective(profile: str) -> Objective:
    return Document.read(profile_path(profile)).validate(Objective, "objective")
