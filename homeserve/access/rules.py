"""A person's rules: which models they may use, a prompt that they cannot remove, and when they may ask."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict

from homeserve.values.errors import RequestError

_TIME = r"\s*([01]?[0-9]|2[0-3]|24(?=[:.]00))[:.]([0-5][0-9])\s*"
_HOURS = re.compile(rf"{_TIME}[-‐‑–—−]{_TIME}")


def parse_hours(typed: str) -> str:
    """Write a span of the day as `07:00-20:00`. Raises ValueError.

    Minutes are required, since `9-5` would mean a span through the night.
    """
    if not (found := _HOURS.fullmatch(typed)):
        raise ValueError("expected two times on the 24-hour clock, as in 07:00-20:00")
    start, end = (f"{int(found[hour]) % 24:02}:{found[hour + 1]}" for hour in (1, 3))
    if start == end:
        raise ValueError('expected two different times. To allow all day, give --hours ""')
    return f"{start}-{end}"


class Rules(BaseModel):
    """An empty value sets no limit."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    models: tuple[str, ...] = ()
    """The names or aliases of the models that the person may use."""
    prompt: str = ""
    """Text that is added to the system prompt of every chat."""
    hours: Annotated[str, AfterValidator(parse_hours)] | None = None
    """When requests are taken, in the box's local time. The span may cross midnight."""

    def changed(self, changes: "Rules") -> "Rules":
        """A copy with the values that `changes` was given explicitly, even empty ones."""
        return self.model_copy(update=changes.model_dump(exclude_unset=True))

    def is_open(self, now: datetime) -> bool:
        if not self.hours:
            return True
        (start, end), time = self.hours.split("-"), f"{now:%H:%M}"
        return start <= time < end if start < end else not end <= time < start

    def check_hours(self) -> None:
        """Raise a 403 outside the hours."""
        if not self.is_open(now := datetime.now().astimezone()):
            message = f"This key works {self._hours_in_words()}, and it is {now:%H:%M %Z} on the server."
            raise RequestError(message, 403, "outside_hours")

    def in_words(self) -> Iterator[str]:
        """Describe each rule that is set. The text is the owner's, and may hold any character."""
        if self.models:
            yield f"only {', '.join(self.models)}"
        if self.hours:
            yield self._hours_in_words()
        if self.prompt:
            yield f'told "{self.prompt}"'

    def _hours_in_words(self) -> str:
        start, _, end = (self.hours or "").partition("-")
        return f"from {start} to {end}" + (" the next day" if "00:00" < end < start else "")


NO_RULES = Rules()
