"""One budget for every model: what is always held, which chat models fit together, and the most at once."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

from homeserve.config.settings import Settings
from homeserve.models.header import Kind
from homeserve.models.locate import ModelInfo
from homeserve.sizing.budget import Budget, MemoryPlan
from homeserve.sizing.estimate import Estimate
from homeserve.sizing.planner import Planner
from homeserve.values.engine import HOST, Device
from homeserve.values.errors import HomeserveError
from homeserve.values.text import format_bytes

Stay = Literal["resident", "swapped", "too_large"]

_SUMMED = (
    "weights_bytes", "cache_bytes", "compute_bytes", "runtime_bytes", "host_cache_bytes", "daemon_bytes",
    "shared_bytes", "pictures_bytes", "expert_cache_bytes",
)  # fmt: skip
_STANDING = ("host_cache_bytes", "daemon_bytes")


def memory_of(device: Device) -> str:
    """A name that every model knows it by: each process numbers the devices that it sees from 0."""
    return f"{device.lender} {device.name}" if device.lender else device.pci_address or device.name


def with_free(planner: Planner, free_bytes: Mapping[str, int]) -> Planner:
    """The same model, on a box with that much free in each memory that has a reading."""

    def changed(device: Device) -> Device:
        known = device.free_bytes is not None and memory_of(device) in free_bytes
        return replace(device, free_bytes=max(free_bytes[memory_of(device)], 0)) if known else device

    return replace(planner, host=changed(planner.host), cards=tuple(map(changed, planner.cards)))


@dataclass(frozen=True, eq=False)
class SizedModel:
    entry: str | None
    """Its key under `models`. None for the default model."""
    info: ModelInfo
    settings: Settings
    plan: MemoryPlan
    devices: tuple[Device, ...]
    """One for each of the plan's budgets."""
    planner: Planner | None = None
    """For a chat model."""
    notes: tuple[str, ...] = ()
    """For an embedder, to follow its name. A chat model's are its estimate's."""

    @property
    def name(self) -> str:
        return self.entry or self.info.name

    @property
    def kind(self) -> Kind:
        return self.info.header.kind

    @cached_property
    def budgets(self) -> dict[str, Budget]:
        return dict(zip(map(memory_of, self.devices), self.plan.budgets, strict=True))

    @cached_property
    def needs(self) -> Counter[str]:
        """Bytes of each memory while it is loaded, and one of each thing that a single model can have."""
        needs = Counter({name: each.total_bytes + each.shared_bytes for name, each in self.budgets.items()})
        return needs + Counter(self.exclusive)

    @property
    def exclusive(self) -> set[str]:
        """A lender serves one process at a time, and a card that cannot be read is not shared out."""
        lenders = {f"the lender {device.lender}" for device in self.devices if device.lender}
        cards = (device for device in self.devices[:-1] if device.free_bytes is None)
        return lenders | {f"all of {memory_of(card)}" for card in cards}

    @property
    def standing(self) -> Counter[str]:
        """What it holds even while another chat model has its place. An embedder keeps its own."""
        in_ram = Counter({HOST: sum(getattr(self.plan.host, part) for part in _STANDING)})
        return in_ram if self.kind == "chat" else in_ram + self.needs

    @property
    def computes_on(self) -> frozenset[str]:
        placement = self.plan.params.placement
        cards = {name for name, each in self.budgets.items() if name != HOST and each.weights_bytes}
        whole = cards and placement.gpu_layers is None and not placement.ram_expert_layers
        return frozenset(cards if whole else {*cards, HOST})

    @property
    def encodes_on(self) -> frozenset[str]:
        """Where its pictures are encoded."""
        cards = {name for name, each in self.budgets.items() if name != HOST and each.pictures_bytes}
        return frozenset(cards or {HOST})

    @property
    def place(self) -> str:
        """For people."""
        used = (device for device in self.devices if memory_of(device) in self.computes_on)
        return " + ".join("CPU" if device.name == HOST else device.label for device in used)


@dataclass(frozen=True)
class _Share(Estimate):
    """A model's estimate beside others, which have a say in its spare sequences and its host cache."""

    chosen: MemoryPlan

    @cached_property
    def plan(self) -> MemoryPlan:
        return self.chosen


@dataclass(frozen=True)
class CombinedPlan:
    """`kinds.survey.plan_models` makes it."""

    models: tuple[SizedModel, ...]
    """The default model first."""

    @property
    def default(self) -> SizedModel:
        return self.models[0]

    @cached_property
    def chat_models(self) -> tuple[SizedModel, ...]:
        return tuple(model for model in self.models if model.kind == "chat")

    @cached_property
    def devices(self) -> dict[str, Device]:
        """The cards, then RAM, each as the first model that uses it read it."""
        found = {memory_of(d): d for model in reversed(self.models) for d in model.devices}
        return dict(sorted(found.items(), key=lambda item: item[0] == HOST))

    @cached_property
    def room(self) -> dict[str, int]:
        """What the chat models share, keyed like their `needs`. A memory that is not here refuses nothing."""
        standing = _total(model.standing for model in self.models)
        headroom_bytes = self.default.settings.memory.headroom_bytes
        limits = {n: d.total_bytes if d.free_bytes is None else d.free_bytes for n, d in self.devices.items()}
        room = {
            name: size - headroom_bytes - standing[name] for name, size in limits.items() if size is not None
        }
        return room | {name: 1 for model in self.chat_models for name in model.exclusive}

    @cached_property
    def groups(self) -> list[tuple[SizedModel, ...]]:
        """Every set of chat models that may be loaded at once. One alone counts even if it does not fit."""
        found: list[tuple[tuple[SizedModel, ...], Counter[str]]] = []
        for model in self.chat_models:
            grown = [((*group, model), needs + model.needs) for group, needs in found]
            found += [((model,), model.needs), *(each for each in grown if self._holds(each[1]))]
        return [group for group, _ in found]

    @property
    def fits(self) -> bool:
        """Each chat model does, beside all that is always held."""
        return all(self._holds(model.needs) for model in self.chat_models)

    @property
    def fits_together(self) -> bool:
        return self.chat_models in self.groups

    @cached_property
    def fullest(self) -> tuple[SizedModel, ...]:
        """The models that take the most when they are loaded at once, of the cards first and then of RAM."""

        def size(group: tuple[SizedModel, ...]) -> tuple[int, int]:
            needs = _total(model.needs for model in group)
            return needs.total() - needs[HOST], needs[HOST]

        group = max(self.groups, key=size)
        return tuple(model for model in self.models if model in group or model.kind != "chat")

    @cached_property
    def budgets(self) -> tuple[Budget, ...]:
        """The most that each memory can be asked for, whichever models are loaded."""
        return tuple(map(self._peak, self.devices))

    @property
    def sharing_notes(self) -> tuple[str, ...]:
        notes = [f"{model.name} {note}" for model in self.models for note in model.notes]
        if self.fits and not self.fits_together:
            notes.append("The chat models do not all fit at once, so they are swapped as they are asked for.")
        return tuple(notes)

    @property
    def notes(self) -> tuple[str, ...]:
        own = (
            f"{model.entry}: {note}" if model.entry else note
            for model in self.chat_models
            for note in self.estimate(model).notes
        )
        return (*own, *self.sharing_notes)

    @cached_property
    def residents(self) -> tuple[SizedModel, ...]:
        """Those that are loaded at the start: the default model, what fits beside it, and the embedders."""
        together = self.chat_models[:1]
        for model in self.chat_models[1:]:
            if self._holds(_total(each.needs for each in (*together, model))):
                together += (model,)
        return tuple(model for model in self.models if model in together or model.kind != "chat")

    def stay(self, model: SizedModel) -> Stay:
        if model.kind == "chat" and not self._holds(model.needs):
            return "too_large"
        return "resident" if model in self.residents else "swapped"

    def slack(self) -> dict[str, int]:
        """What is left of each memory at its fullest."""
        peaks = {
            name: max(sum(m.needs[name] for m in group) for group in self.groups) for name in self.devices
        }
        return {name: self.room[name] - peak for name, peak in peaks.items() if name in self.room}

    def estimate(self, model: SizedModel) -> Estimate:
        """Of a chat model, on a box that lacks what the others always hold. So its advice counts them."""
        assert model.planner
        others = _total(other.standing for other in self.models if other is not model)
        readings = ((name, device.free_bytes) for name, device in self.devices.items())
        free = {name: max(size - others[name], 0) for name, size in readings if size is not None}
        budgets = (replace(each, free_bytes=free.get(name)) for name, each in model.budgets.items())
        return _Share(
            with_free(model.planner, free), model.settings, replace(model.plan, budgets=(*budgets,))
        )

    def refusal(self) -> HomeserveError:
        """Why it does not fit, with the ways out for the first model that does not."""
        short = next((m for m in self.chat_models if not self._holds(m.needs)), self.default)
        refusal = self.estimate(short).refusal()
        if len(self.models) == 1:
            return refusal
        place = f"under `models.{short.entry}`" if short.entry else "at the top level"
        held = ", ".join(
            f"{model.name} {format_bytes(model.standing.total())}"
            for model in self.models
            if model is not short
        )
        return type(refusal)(
            f"{short.name}, whose settings are {place}:\n{refusal}\n"
            f"What is free leaves out what the other models always hold: {held}."
        )

    def keeping(self, running: Mapping[str | None, SizedModel]) -> Self:
        """With these models as they already run, unless the others would lose by it."""
        kept = type(self)(
            tuple(
                replace(model, plan=old.plan)
                if (old := running.get(model.entry)) and old.budgets.keys() == model.budgets.keys()
                else model
                for model in self.models
            )
        )
        return kept if kept.fits and len(kept.groups) >= len(self.groups) else self

    def _holds(self, needs: Counter[str]) -> bool:
        return all(needs[name] <= size for name, size in self.room.items())

    def _peak(self, memory: str) -> Budget:
        group = max(self.groups, key=lambda group: sum(model.needs[memory] for model in group))
        users = [model for model in self.models if memory in model.budgets]

        def summed(part: str) -> int:
            counted = (m for m in users if m in group or m.kind != "chat" or part in _STANDING)
            return sum(getattr(model.budgets[memory], part) for model in counted)

        free_bytes = self.devices[memory].free_bytes
        return replace(users[0].budgets[memory], free_bytes=free_bytes, **{p: summed(p) for p in _SUMMED})  # type: ignore[arg-type]


def _total(amounts: Iterable[Counter[str]]) -> Counter[str]:
    return sum(amounts, Counter[str]())
