"""Everything a replay found. This is `replay --json`, so field names are public: add, never rename."""

from collections.abc import Iterator
from datetime import datetime
from typing import Literal

from pydantic import BaseModel, Field

from homeserve.config.settings import ClassSettings, Proof
from homeserve.hardware import Machine
from homeserve.loadgen.metrics import Measurement
from homeserve.values.jobs import RequestClass
from homeserve.values.text import counted

Rule = Literal[
    "memory_margin", "out_of_memory", "errors", "first_token", "p95_time", "reading_speed", "no_gain", "time"
]
MEMORY_RULES: tuple[Rule, ...] = ("memory_margin", "out_of_memory")
GOOD_SHARE = 0.9
"""Of requests on target, for a box to count as keeping up."""


class CandidateLimits(BaseModel, frozen=True):
    """Limits to try, named as in the config."""

    slots: int
    context: int
    pool: int
    step_tokens: int

    @property
    def changes(self) -> dict[str, object]:
        return {f"limits.{name}": value for name, value in self}

    @property
    def shares_pool(self) -> bool:
        """Not every slot can be full at once."""
        return self.pool < self.slots * self.context

    def with_pool(self, tokens: int) -> "CandidateLimits":
        return self.model_copy(update={"context": min(self.context, tokens), "pool": tokens})

    def __str__(self) -> str:
        pool = "" if self.pool == self.slots * self.context else f" in a pool of {self.pool:,}"
        return f"{counted(self.slots, 'slot')} × {self.context:,} tokens{pool}"


class Fit(BaseModel):
    """What memory allows at one number of slots, by the estimate."""

    slots: int
    largest_context: int | None
    """With every slot full at once, up to the model's trained length. None if not even a short one fits."""
    limits: CandidateLimits | None
    """Those to try. With a smaller pool than slots × context, the context may exceed `largest_context`."""
    needed_bytes: int | None
    """By the engine alone."""
    budget_bytes: int | None = None
    """With the headroom, the host cache and the daemon: what `estimate` says that these limits need."""
    context_bound: Literal["wanted", "trained", "memory", "time", "pool"] | None = None
    """What keeps the context from being longer."""
    full_prompt_s: float | None = None
    """How long a prompt that fills the context takes to read, projected from shorter ones."""


class Breach(BaseModel):
    rule: Rule
    concurrency: int
    reason: str


class Level(Measurement):
    limits: CandidateLimits | None = None
    """None when the server is not ours."""
    gain: float | None = None
    """Output tokens a second, over those of level 1."""
    static: Measurement | None = None
    breaches: list[Breach]

    @property
    def safe(self) -> bool:
        return not any(breach.rule in MEMORY_RULES for breach in self.breaches)

    @property
    def meets_targets(self) -> bool:
        return all(breach.rule == "no_gain" for breach in self.breaches)


class Trial(BaseModel):
    """How one number of slots served the demand."""

    slots: int
    goodput: float
    goodput_by_class: dict[RequestClass, float]
    ttft_p95_s: float | None
    near_best: bool
    """Its goodput is within the noise of the highest."""


class Demand(BaseModel):
    """The same requests at the same moments, played against each number of slots."""

    simulated: bool
    """Through the scheduler on this box's measured step costs. If not, these are the levels' own figures."""
    requests: int
    rate_per_minute: float | None
    """None for scripted arrivals."""
    trials: list[Trial]

    def trial(self, slots: int) -> Trial | None:
        return next((trial for trial in self.trials if trial.slots == slots), None)


class WorstCase(BaseModel):
    limits: CandidateLimits
    outcome: Literal["passed", "failed", "inconclusive"]
    reason: str
    full_prompt_s: float | None = None
    measurement: Measurement | None = None
    proof: Proof | None = None


class Recommendation(CandidateLimits, frozen=True):
    reasons: list[str]
    meets_targets: bool | None
    """With every slot always busy. None when that level was not measured."""
    batching_pays: bool | None
    """None when it was not measured, or the gain is too close to call."""
    goodput: float | None = None
    """On the household's demand. None when that could not be judged."""
    proven: bool = False
    proof: Proof | None = None

    @property
    def limits(self) -> CandidateLimits:
        return CandidateLimits(
            slots=self.slots, context=self.context, pool=self.pool, step_tokens=self.step_tokens
        )

    @property
    def keeps_up(self) -> bool | None:
        return self.meets_targets if self.goodput is None else self.goodput >= GOOD_SHARE

    def config_changes(self) -> dict[str, object]:
        """For `config.write.draft_config`. A full pool stays automatic, and no earlier proof survives."""
        pool = None if self.pool == self.slots * self.context else self.pool
        return {**self.limits.changes, "limits.pool": pool, "proof": self.proof}


class Played(BaseModel):
    """The workload, as it was sized for this box."""

    name: str
    description: str
    arrivals: str
    seed: int
    scale: float = 1.0
    rate_per_minute: float | None = None
    """Of timed arrivals at level 1."""


class ReplayResult(BaseModel):
    version: Literal[1] = 1
    started_at: datetime = Field(default_factory=lambda: datetime.now().astimezone())
    elapsed_s: float = 0.0
    interrupted: bool = False
    quick: bool
    model: str
    url: str | None = None
    machine: Machine | None = None
    settings: dict[str, str | int] = {}
    """What was held equal at every level."""
    profile: str
    targets: dict[RequestClass, ClassSettings]
    workload: Played
    noise: float
    """A smaller change in throughput than this share counts as none."""
    fits: list[Fit] = []
    depth_measured: bool = False
    """If not, each fit's `full_prompt_s` is rougher: the cost of depth comes from the model's shape alone."""
    levels: list[Level] = []
    stopped_by: Breach | None = None
    demand: Demand | None = None
    cannot_judge: str | None = None
    """Why the slots are the objective's starting ones, and not a finding."""
    worst_cases: list[WorstCase] = []
    recommendation: Recommendation | None = None
    notes: list[str] = []

    def remarks(self) -> list[str]:
        """The notes, and what the recommendation would have said if there is none."""
        cut_short = ["Interrupted: these are the levels that had finished."] if self.interrupted else []
        breaches = (
            [] if self.recommendation else [level.breaches[0] for level in self.levels if level.breaches]
        )
        return [*cut_short, *(f"Level {each.concurrency}: {each.reason}" for each in breaches), *self.notes]

    def plays(self) -> Iterator[tuple[str, Measurement]]:
        """Every measurement, with what kind of play it was."""
        for level in self.levels:
            yield "continuous" if self.url is None else "remote", level
            if level.static:
                yield "static", level.static
        yield from (("worst case", run.measurement) for run in self.worst_cases if run.measurement)

    def level(self, concurrency: int) -> Level | None:
        return next((level for level in self.levels if level.concurrency == concurrency), None)

    def worst_case(self, limits: CandidateLimits) -> WorstCase | None:
        """The latest on these limits."""
        return next((run for run in reversed(self.worst_cases) if run.limits == limits), None)

    def fit(self, slots: int) -> Fit | None:
        return next((fit for fit in self.fits if fit.slots == slots), None)
