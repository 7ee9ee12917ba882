"""The types of settings. Each accepts the spellings that people type, such as `auto` or `a, b`."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, StringConstraints

from homeserve.config.units import (
    Number,
    Proportion,
    Seconds,
    Tokens,
    check_unambiguous,
    parse_count,
    parse_share,
)
from homeserve.values.jobs import MAX_STOP_CHARS, MAX_STOPS

MAX_TOKENS = 2**30  # llama.cpp counts cells in 32 bits


def lowered(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _none_for(*words: str) -> BeforeValidator:
    return BeforeValidator(lambda value: None if lowered(value) in words else value)


def _as_list(value: object) -> object:
    """Read a list setting, which may be left empty, or written as one item or as `a, b`."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    if isinstance(value, int | float):
        return [value]
    return [] if value is None else value


def _layer_count(value: object) -> int | str:
    if lowered(value) == "all":
        return "all"
    if not str(value).strip().isdecimal():
        raise ValueError("expected a number of layers, or all")
    return int(str(value))


def _device(value: object) -> object:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return lowered(value) if lowered(value) in ("auto", "cpu") else value


def _card_share(value: object) -> float:
    """Read a card's share of a model, which people often give as its megabytes."""
    check_unambiguous(value)
    return parse_share(value)


def _version(value: object) -> int:
    if parse_count(value) != 1:
        raise ValueError("this homeserve reads version 1; upgrade it to read a newer file")
    return 1


AnyCase = BeforeValidator(lowered)
Listed = BeforeValidator(_as_list)
OrAuto = _none_for("auto")
OrOff = _none_for("off", "none", "never")
Version = Annotated[Literal[1], BeforeValidator(_version)]
Devices = Annotated[str, Field(min_length=1), BeforeValidator(_device)]
Layers = Annotated[int | Literal["all"], BeforeValidator(_layer_count)]
Period = Annotated[Seconds, Field(gt=0)]
CacheTokens = Annotated[Tokens, Field(ge=16, le=MAX_TOKENS)]
ReplyCap = Annotated[Annotated[Tokens, Field(ge=1, le=MAX_TOKENS)] | None, OrOff]
Share = Annotated[Annotated[Proportion, Field(ge=0, le=1)] | None, OrAuto]
CardShare = Annotated[float, Field(ge=0), BeforeValidator(_card_share)]
Penalty = Annotated[Annotated[Number, Field(ge=-2, le=2)] | None, OrAuto]
Stop = Annotated[str, StringConstraints(strip_whitespace=False, min_length=1, max_length=MAX_STOP_CHARS)]
Stops = Annotated[
    tuple[Stop, ...],
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),  # its commas are its own
]
