"""The workload file: which requests a household sends, and when. See `docs/reference/tuning.md`."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from homeserve.config.documents import read_document
from homeserve.config.fields import AnyCase, Version
from homeserve.config.paths import packaged_dir
from homeserve.config.settings import Section
from homeserve.config.units import Count, Rate, Seconds, Tokens, parse_tokens
from homeserve.values.errors import ConfigError, UsageError
from homeserve.values.jobs import RequestClass

RECORDED = "recorded"
WORST_CASE = "worst-case"
LONGEST_TOKENS = 2**20
_MOST_REQUESTS = 2000

Arrivals = Literal["closed", "timed", "waves", "scripted"]


def _parse_span(value: object) -> tuple[int, int]:
    ends = value if isinstance(value, list | tuple) else [value, value]
    if len(ends) != 2:
        raise ValueError("expected one length, or the shortest and the longest, like [20, 60]")
    low, high = map(parse_tokens, ends)
    if not 1 <= low <= high <= LONGEST_TOKENS:
        raise ValueError(f"expected lengths from 1 to {LONGEST_TOKENS:,} tokens, the shortest first")
    return low, high


Span = Annotated[tuple[int, int], BeforeValidator(_parse_span)]
Label = Annotated[str, BeforeValidator(lambda text: "" if text is None else text)]


class RequestTemplate(Section):
    """One kind of request. Lengths leave out what the chat template adds."""

    name: Label = ""
    request_class: Annotated[RequestClass, AnyCase] = Field("chat", alias="class")
    count: Count = Field(1, ge=1, le=1000)
    """The number of conversations of this kind in one round (one pass over all the kinds)."""
    turns: Count = Field(1, ge=1, le=100)
    """Requests in each conversation. A later one carries the earlier ones as history."""
    shared_tokens: Tokens = Field(0, ge=0, le=LONGEST_TOKENS)
    """The length of a system prompt that all requests of this name share."""
    prompt_tokens: Span
    reply_tokens: Span
    ends: Annotated[Literal["limit", "early"], AnyCase] = "limit"
    """`limit` forces the reply to its full length, and `early` lets the model stop before it."""
    fill_context: bool = False
    """Stretch the prompt until the conversation ends at the context limit."""
    at_s: Seconds | None = Field(None, ge=0, le=86_400)


class Workload(Section):
    version: Version = 1
    name: Label = ""
    description: Label = ""
    seed: Count = 1
    arrivals: Annotated[Arrivals, AnyCase] = "closed"
    rate_per_minute: Rate | None = Field(None, ge=0.01)
    """The rate of timed arrivals at level 1; level N has N times as many. None suits it to the box."""
    wave_size: Count = Field(1, ge=1, le=100)
    """The requests in a wave at level 1; level N has N times as many."""
    requests: tuple[RequestTemplate, ...] = Field(min_length=1)

    @model_validator(mode="after")
    def _can_be_played(self) -> Self:
        if any((kind.at_s is None) == (self.arrivals == "scripted") for kind in self.requests):
            raise ValueError(
                "with `arrivals: scripted` every request needs `at_s`, and otherwise none has it"
            )
        if self.round_requests > _MOST_REQUESTS:
            raise ValueError(
                f"expected at most {_MOST_REQUESTS:,} requests, counting every `count` × `turns`"
            )
        return self

    @property
    def round_requests(self) -> int:
        return sum(kind.count * kind.turns for kind in self.requests)

    @property
    def fills_context(self) -> bool:
        return any(kind.fill_context for kind in self.requests)


def shipped_workloads() -> dict[str, Path]:
    return {path.stem: path for path in sorted((packaged_dir("profiles") / "workloads").glob("*.yaml"))}


def load_workload(reference: str) -> Workload:
    """Load a shipped workload by its name, or the owner's own by its path."""
    shipped = shipped_workloads()
    path = shipped.get(reference, Path(reference).expanduser())
    if not path.exists():
        names = ", ".join([*shipped, RECORDED])
        raise UsageError(
            f"There is no workload `{reference}`. Give the path of a YAML file, or one of: {names}."
        )
    try:
        workload = read_document(path, Workload)
    except ConfigError as error:
        raise UsageError(str(error)) from None
    return workload.model_copy(update={"name": workload.name or path.stem})
