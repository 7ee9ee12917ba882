"""Every setting, with its default. `docs/configuration.md` explains them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
)

from homeserve.config import addresses, problems
from homeserve.config.dotted import with_changes
from homeserve.config.units import MIB, Bytes, Count, Number, Proportion, Seconds, Tokens, parse_count
from homeserve.values.errors import ConfigError
from homeserve.values.geometry import KvType
from homeserve.values.jobs import RequestClass

ProfileName = Literal["solo", "household", "throughput", "cautious"]
PROFILE_NAMES: tuple[ProfileName, ...] = get_args(ProfileName)

MAX_SLOTS = 64
MAX_TOKENS = 2**30  # llama.cpp counts cells in 32 bits


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _none_for(*words: str) -> BeforeValidator:
    return BeforeValidator(lambda value: None if _lower(value) in words else value)


def _as_list(value: object) -> object:
    """A list may be left empty, or written as one item or as `a, b`."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    if isinstance(value, int | float):
        return [value]
    return [] if value is None else value


def _layer_count(value: object) -> int | str:
    if _lower(value) == "all":
        return "all"
    if not str(value).strip().isdecimal():
        raise ValueError("expected a number of layers, or all")
    return int(str(value))


def _device(value: object) -> object:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return _lower(value) if _lower(value) in ("auto", "cpu") else value


def _version(value: object) -> int:
    if parse_count(value) != 1:
        raise ValueError("this homeserve reads version 1; upgrade it to read a newer file")
    return 1


AnyCase = BeforeValidator(_lower)
Listed = BeforeValidator(_as_list)
OrAuto = _none_for("auto")
OrOff = _none_for("off", "none", "never")
Version = Annotated[Literal[1], BeforeValidator(_version)]
Layers = Annotated[int | Literal["all"], BeforeValidator(_layer_count)]
Period = Annotated[Seconds, Field(gt=0)]
CacheTokens = Annotated[Tokens, Field(ge=16, le=MAX_TOKENS)]
ReplyCap = Annotated[Annotated[Tokens, Field(ge=1, le=MAX_TOKENS)] | None, OrOff]


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True
    )


class Limits(Section):
    slots: Annotated[Count, Field(ge=1, le=MAX_SLOTS)] = 4
    context: Annotated[CacheTokens | None, OrAuto] = None
    """None means 8,192, or the model's trained length if that is less."""
    pool: Annotated[CacheTokens | None, OrAuto] = None
    """None means slots × context."""
    step_tokens: Annotated[Tokens, Field(ge=8, le=65_536)] = 512
    reply_tokens: ReplyCap = None
    queue_length: Annotated[Count, Field(ge=0, le=100_000)] = 64
    queue_wait_s: Period = 300
    body_bytes: Annotated[Bytes, Field(ge=1024)] = 8 * MIB


class Listen(Section):
    host: Annotated[str, AfterValidator(addresses.listen_host)] = "127.0.0.1"
    port: Annotated[Count, Field(ge=0, le=65535)] = 11435
    allowed_hosts: Annotated[tuple[Annotated[str, AfterValidator(addresses.allowed_host)], ...], Listed] = ()
    allowed_origins: Annotated[
        tuple[Annotated[str, AfterValidator(addresses.allowed_origin)], ...], Listed
    ] = ()
    keyless_addresses: Annotated[tuple[Annotated[str, AfterValidator(addresses.network)], ...], Listed] = ()


class Gpu(Section):
    layers: Layers = "all"
    experts_in_ram: Layers = 0
    split: Annotated[tuple[Annotated[Proportion, Field(ge=0)], ...], Listed] = ()
    remote: Annotated[tuple[Annotated[str, AfterValidator(addresses.lender)], ...], Listed] = ()

    @field_validator("split")
    @classmethod
    def _some_card_has_a_share(cls, split: tuple[float, ...]) -> tuple[float, ...]:
        if split and not any(split):
            raise ValueError("expected a share above 0 for at least one card")
        return split

    @field_validator("remote")
    @classmethod
    def _each_lender_once(cls, remote: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(remote))


class Memory(Section):
    kv_type: Annotated[KvType, AnyCase] = "f16"
    headroom_bytes: Annotated[Bytes, Field(ge=0)] = 512 * MIB
    host_cache_bytes: Annotated[Annotated[Bytes, Field(ge=0)] | None, OrAuto] = None
    """None lets the estimate choose."""
    spare_sequences: Annotated[Annotated[Count, Field(ge=0, le=64)] | None, OrAuto] = None
    """None lets the estimate choose."""


class ClassSettings(Section):
    priority: Count
    """Lower is more urgent."""
    first_token_s: Annotated[Period | None, OrOff] = None
    pause_s: Annotated[Period | None, OrOff] = None
    pace_tokens_per_s: Annotated[Annotated[Number, Field(gt=0)] | None, OrOff] = None
    done_s: Annotated[Period | None, OrOff] = None
    reply_tokens: ReplyCap = None

    @property
    def per_token_s(self) -> float | None:
        """The pace target, as the longest mean time between tokens."""
        return 1 / self.pace_tokens_per_s if self.pace_tokens_per_s else None

    def is_met(
        self, *, first_token_s: float | None, per_token_s: float | None, pause_s: float | None, done_s: float
    ) -> bool:
        """A target that cannot be judged, such as the pace of a one-token reply, is not held against it."""
        measured_and_allowed = (
            (first_token_s, self.first_token_s),
            (per_token_s, self.per_token_s),
            (pause_s, self.pause_s),
            (done_s, self.done_s),
        )
        return all(value is None or limit is None or value <= limit for value, limit in measured_and_allowed)


DEFAULT_CLASSES: dict[RequestClass, ClassSettings] = {
    "voice": ClassSettings(priority=0, first_token_s=1, pause_s=1, pace_tokens_per_s=5, reply_tokens=512),
    "chat": ClassSettings(priority=1, first_token_s=3, pause_s=1, pace_tokens_per_s=5),
    "code": ClassSettings(priority=2, first_token_s=5, pause_s=2, pace_tokens_per_s=5),
    "document": ClassSettings(priority=3, first_token_s=30, pause_s=5),
    "background": ClassSettings(priority=4, done_s=30, reply_tokens=2048),
}


class Scheduling(Section):
    step_aim_s: Annotated[Period | None, OrOff] = 0.1
    """How long a step should take while someone is reading. None always takes full steps."""
    background_share: Annotated[Proportion, Field(ge=0, le=1)] = 0.2


class Supervision(Section):
    hang_s: Period = 30
    drain_s: Annotated[Seconds, Field(ge=0)] = 20
    idle_sleep_s: Annotated[Period | None, OrOff] = None


class History(Section):
    requests: Annotated[Count, Field(ge=0)] = 50_000
    """How many to keep. 0 keeps none."""


class Proof(Section):
    """What the limits were last proven on, by a worst-case replay."""

    model: str
    device: str
    engine: str
    slots: Count
    context: Tokens
    date: str


class Settings(Section):
    version: Version = 1
    model: Annotated[str, Field(min_length=1)] = "starter"
    profile: Annotated[ProfileName, AnyCase] = "household"
    device: Annotated[str, Field(min_length=1), BeforeValidator(_device)] = "auto"
    """`auto`, `cpu`, or cards separated by commas."""
    threads: Annotated[Annotated[Count, Field(ge=1, le=512)] | None, OrAuto] = None
    batching: Annotated[Literal["continuous", "static"], AnyCase] = "continuous"
    chat_template: Path | None = None
    aliases: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Listed] = ()
    limits: Limits = Limits()
    listen: Listen = Listen()
    gpu: Gpu = Gpu()
    memory: Memory = Memory()
    classes: dict[RequestClass, ClassSettings] = DEFAULT_CLASSES
    scheduling: Scheduling = Scheduling()
    supervision: Supervision = Supervision()
    history: History = History()
    proof: Proof | None = None

    @property
    def top_priority(self) -> int:
        return min(wanted.priority for wanted in self.classes.values())

    @field_validator("classes", mode="before")
    @classmethod
    def _over_the_defaults(cls, given: object) -> object:
        if not isinstance(given, Mapping):
            return given
        classes = {**DEFAULT_CLASSES, **given}
        for name, default in DEFAULT_CLASSES.items():
            changes = classes[name]
            if changes is None or isinstance(changes, Mapping):
                classes[name] = {**default.model_dump(), **(changes or {})}
        return classes

    def changed(self, changes: Mapping[str, object]) -> Self:
        """A copy, checked as a file would be. `changes` is keyed like "limits.slots". Raises ConfigError."""
        # Only the sections that change are checked again: the planner tries dozens on each keystroke.
        given = {name: getattr(self, name) for name in self.model_fields_set}
        given |= self.model_dump(include={key.partition(".")[0] for key in changes}, exclude_unset=True)
        try:
            return self.model_validate(with_changes(given, changes))
        except ValidationError as error:
            raise ConfigError("\n".join(text for _, text in problems.explain(error, Settings))) from None
