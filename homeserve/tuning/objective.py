"""What a replay aims for: the `objective:` block of a profile, and the options that the owner gave."""

from typing import Literal

from pydantic import Field

from homeserve.config.documents import Document
from homeserve.config.profiles import profile_path
from homeserve.config.settings import Section
from homeserve.config.units import Count, Number, Proportion, Seconds, Tokens


class Objective(Section):
    prefer: Literal["reply_speed", "latency", "throughput", "headroom"]
    start_slots: Count = Field(ge=1)
    """The number of slots to recommend, unless another does better by more than the noise."""
    context_tokens: Tokens = Field(ge=16)
    """The context to recommend, if it fits and this box can prefill it within `worst_case_s`."""
    least_context_tokens: Tokens = Field(ge=16)
    """The context is not cut below this for the sake of more slots or a shorter worst case."""
    worst_case_s: Seconds = Field(600, gt=0)
    """Limits the pool, and with it the context, to the tokens that this box can prefill in this time."""
    requests_per_minute: Number = Field(20, gt=0)
    """The rate of requests in a simulated burst. It is lowered on a box that is too slow for it."""
    target_slack: Number = Field(1, ge=1)
    """A p95 may be this many times its class's target."""
    reading_tokens_per_s: Number = Field(5, gt=0)
    step_s: Seconds | None = Field(None, gt=0)
    """The longest that a new request should wait for a full step to end. None keeps the step size as set."""
    least_gain: Proportion = Field(0.05, ge=0)
    """The smallest gain in throughput that counts as more than noise, however steady the box seems."""


def load_objective(profile: str) -> Objective:
    return Document.read(profile_path(profile)).validate(Objective, "objective")
