"""This box and this model, read once: what fits at each level, and whether the box is ours to use."""

from dataclasses import dataclass
from typing import Self

from homeserve.client import Endpoint
from homeserve.config.image import in_image
from homeserve.config.load import LoadedConfig
from homeserve.config.settings import Proof, Settings
from homeserve.hardware import Machine, read_machine
from homeserve.hardware.device import choose_device
from homeserve.models.locate import ModelInfo
from homeserve.sizing.estimate import Estimate
from homeserve.sizing.house_survey import size_house
from homeserve.sizing.planner import Planner
from homeserve.sizing.search import largest_context
from homeserve.status import parse_status
from homeserve.tuning.proof import describe_today
from homeserve.tuning.result import CandidateLimits, Fit
from homeserve.values.errors import HomeserveError

_SMALL_CONTEXT_TOKENS = 256


@dataclass(frozen=True, slots=True)
class BoxCapacity:
    settings: Settings
    model: ModelInfo
    machine: Machine
    planner: Planner

    @classmethod
    def read(cls, settings: Settings) -> Self:
        """Blocks for up to a few seconds."""
        machine = read_machine()
        # The limits in the config are what is being decided, and must not decide whether the survey works.
        modest = settings.changed({"limits.slots": 1, "limits.context": None, "limits.pool": None})
        house = size_house(modest, machine, quick=True)
        return cls(modest, house.default.info, machine, house.estimate(house.default).planner)

    def settings_for(self, limits: CandidateLimits) -> Settings:
        return self.settings.changed(limits.changes)

    def estimate(self, limits: CandidateLimits) -> Estimate:
        return Estimate(self.planner, self.settings_for(limits))

    def fit(self, slots: int, step_tokens: int, wanted_tokens: int, pool_tokens: int | None = None) -> Fit:
        largest = largest_context(
            self.planner, self.settings.changed({"limits.step_tokens": step_tokens}), slots
        )
        context = min(largest or 0, wanted_tokens, (pool_tokens or slots * wanted_tokens) // slots)
        if context < min(wanted_tokens, largest or wanted_tokens, _SMALL_CONTEXT_TOKENS):
            return Fit(slots=slots, largest_context=largest, limits=None, needed_bytes=None)
        limits = CandidateLimits(slots=slots, context=context, pool=slots * context, step_tokens=step_tokens)
        return Fit(
            slots=slots,
            largest_context=largest,
            limits=limits,
            needed_bytes=self.estimate(limits).plan.total_bytes,
        )

    def refusal(self, slots: int, context_tokens: int = _SMALL_CONTEXT_TOKENS) -> HomeserveError:
        limits = {"limits.slots": slots, "limits.context": context_tokens}
        estimate = Estimate(self.planner, self.settings.changed(limits))
        if estimate.fits:
            return HomeserveError(
                f"--pool leaves each of {slots} slots under {context_tokens} tokens. Raise it."
            )
        return HomeserveError(str(estimate.refusal()))

    def proof(self, limits: CandidateLimits) -> Proof:
        return describe_today(self.settings, self.model, self.estimate(limits).geometry, self.machine)

    def describe(self) -> dict[str, str | int]:
        geometry = self.planner.plan(self.settings).geometry
        today = describe_today(self.settings, self.model, geometry, self.machine)
        trained = self.planner.shape.trained_tokens
        return {
            "engine": today.engine,
            "device": today.device,
            "threads": geometry.threads,
            "kv_type": geometry.kv_type,
            "headroom_bytes": self.settings.memory.headroom_bytes,
            **({"trained_tokens": trained} if trained else {}),
        }


def check_service(loaded: LoadedConfig) -> str | None:
    """Raises if the owner's daemon holds the GPU that a replay needs. Else a caveat, if it runs at all."""
    try:
        status = parse_status(Endpoint.local(loaded).get_json("/status", timeout_s=3))
    except HomeserveError:
        return None
    if not status.held().allocations and status.state == "sleeping":
        return None
    wants_gpu = choose_device(loaded.settings.device, status.hardware).gpu
    holds_gpu = any(allocation.device != "CPU" for allocation in status.held().allocations)
    if holds_gpu and wants_gpu:
        stop = "Stop it first (`sudo systemctl stop homeserve`, or `systemctl --user stop homeserve`)"
        way_out = "Free the GPU first with `homeserve unload`" if in_image() else stop
        raise HomeserveError(
            f"homeserve is already running (process {status.pid}) and holds the GPU, so a replay would "
            f"fight it for memory. {way_out}, or measure it as it is with `homeserve replay --url "
            f"http://127.0.0.1:{loaded.settings.listen.port}`."
        )
    return "homeserve was running beside this replay. Its memory counted as taken, and its work as noise."
