"""A request to send, and the timings measured for it. Field names of `Sample` are public, in `--json`."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, computed_field

from homeserve.config.settings import ClassSettings
from homeserve.values.jobs import RequestClass

WireMessage = dict[str, str]
SampleOutcome = Literal["completed", "rejected", "timed_out", "failed"]


@dataclass(frozen=True, slots=True)
class PlannedRequest:
    messages: tuple[WireMessage, ...]
    max_tokens: int
    request_class: RequestClass | None = "chat"
    """None sends no class header."""
    ignore_eos: bool = True
    name: str = ""
    at_s: float = 0.0
    """When `play_timed` sends it, in seconds after the run began."""
    seed: int = 0


class Sample(BaseModel):
    """The outcome and timings of one request. The client takes all times but `queue_s`."""

    name: str = ""
    request_class: RequestClass = "chat"
    outcome: SampleOutcome
    status: int | None = None
    error: str = ""
    sent_s: float
    """When it was sent, in seconds after the run began. The other times count from this moment."""
    ttft_s: float | None = None
    itl_s: list[float] = []
    """Inter-token latencies: the gaps between chunks with text. A chunk of several tokens has one gap."""
    completion_s: float
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    queue_s: float | None = None
    pauses: int | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def tpot_s(self) -> float | None:
        if self.ttft_s is None or self.output_tokens is None or self.output_tokens < 2:
            return None
        return (self.completion_s - self.ttft_s) / (self.output_tokens - 1)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def longest_pause_s(self) -> float | None:
        return max(self.itl_s, default=None)

    @property
    def completed(self) -> bool:
        return self.outcome == "completed"

    def meets(self, targets: ClassSettings) -> bool:
        return self.completed and targets.is_met(
            first_token_s=self.ttft_s,
            per_token_s=self.tpot_s,
            pause_s=self.longest_pause_s,
            done_s=self.completion_s,
        )
