"""The settings that steer scheduling, as plain data: they travel to the worker on every reload."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from homeserve.values.jobs import RequestClass

if TYPE_CHECKING:
    from homeserve.config.settings import Settings

_DEFAULT_DEADLINE_S = 30.0


@dataclass(frozen=True, slots=True)
class Targets:
    priority: int
    deadline_s: float
    """How long after its arrival a request is overdue."""
    pause_s: float | None
    pace_tokens_per_s: float | None


@dataclass(frozen=True, slots=True)
class Policy:
    classes: dict[RequestClass, Targets]
    top_priority: int
    static: bool
    step_aim_s: float | None
    background_share: float

    @classmethod
    def of(cls, settings: "Settings") -> Self:
        classes = {
            name: Targets(
                wanted.priority,
                wanted.first_token_s or wanted.done_s or _DEFAULT_DEADLINE_S,
                wanted.pause_s,
                wanted.pace_tokens_per_s,
            )
            for name, wanted in settings.classes.items()
        }
        static = settings.batching == "static"
        return cls(
            classes,
            top_priority=settings.top_priority,
            static=static,
            step_aim_s=None if static else settings.scheduling.step_aim_s,
            background_share=settings.scheduling.background_share,
        )
