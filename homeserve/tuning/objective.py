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
    """Up to here slots are worth having so that people need not queue, even if the total does not rise."""
    context_tokens: Tokens = Field(ge=16)
    """The context it needs. More is not tried."""
    least_context_tokens: Tokens = Field(ge=16)
    """A further slot is not worth a context shorter than this."""
    target_slack: Number = Field(1, ge=1)
    """A p95 may be this many times its class's target."""
    reading_tokens_per_s: Number = Field(5, gt=0)
    step_s: Seconds | None = Field(None, gt=0)
    """The longest that a new request should wait for a full step to end. None keeps the step size as set."""
    least_gain: Proportion = Field(0.05, ge=0)
    """A smaller gain is noise, however steady the box seems."""


def load_objective(profile: str) -> Objective:
    return Document.read(profile_path(profile)).validate(Objective, "objective")
