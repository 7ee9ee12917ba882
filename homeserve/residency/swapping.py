"""Which chat models to load and unload. One pure function, asked again whenever anything changes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from homeserve.config.settings import Swapping

Presence = Literal["unloaded", "loading", "loaded", "unloading"]


@dataclass(frozen=True, eq=False, slots=True)
class ModelState:
    needs: Mapping[str, int]
    """Of each memory, unless it is unloaded."""
    presence: Presence
    priority: int | None = None
    """Of the most urgent request that it serves, or would serve if it were loaded. Lower is more urgent."""
    waited_s: float = 0.0
    """How long its requests have waited for it to be given room."""
    stayed_s: float = 0.0
    """Since it finished loading."""
    idle_s: float = 0.0
    default: bool = False
    expected: bool = False
    """It should be loaded even without a request."""
    catching_up: bool = False
    """A reply that was put aside has yet to make another token. Swapping again could keep it from ever."""


@dataclass(slots=True)
class Swap:
    load: list[ModelState] = field(default_factory=list)
    unload: list[ModelState] = field(default_factory=list)
    """Their open replies are put aside, and go on when they are next loaded."""
    drain: dict[ModelState, int] = field(default_factory=dict)
    """Each is to begin only the requests that are more urgent than this priority."""


def plan_swap(models: Sequence[ModelState], room: Mapping[str, int], rules: Swapping, top: int) -> Swap:
    """`top` is the priority of the most urgent class, which is called voice here.

    1. The models that are wanted form a line: voice, then those that have waited too long, then by urgency.
    2. One that fits is loaded. Only the first that does not fit may displace others, and nobody behind it
       takes the room that it waits for.
    3. It picks as few as will do, and unloads them once every one of them may go. Until then they drain.
    """
    swap = Swap()
    holding = [model for model in models if model.presence != "unloaded"]
    staying = [model for model in holding if model.presence != "unloading"]
    voice_is_served = any(model.priority == top for model in staying)
    blocked = False
    for model in _line(models, rules, top):
        if voice_is_served and model.priority != top and not _overdue(model, rules):
            continue  # a load takes the disk, the bus and a core
        if _fit([*holding, model], room) and _fit([*staying, model], room):
            swap.load.append(model)
            holding.append(model)
            staying.append(model)
        elif not blocked and (model.priority is not None or model.default):
            blocked = True
            victims = _victims(model, staying, room, rules, top)
            if all(_may_go(victim, model, rules, top) for victim in victims):
                swap.unload = victims
            elif model.priority is not None:
                swap.drain = {victim: model.priority for victim in victims if _has_stayed(victim, rules)}
            staying = [*(other for other in staying if other not in victims), model]
    return swap


def _line(models: Sequence[ModelState], rules: Swapping, top: int) -> list[ModelState]:
    def place(model: ModelState) -> tuple[float, ...]:
        if model.priority is None:
            return 3, not model.default
        if model.priority == top:
            return 0, -model.waited_s
        return (1, -model.waited_s) if _overdue(model, rules) else (2, model.priority, -model.waited_s)

    wanted = (model for model in models if model.priority is not None or model.expected)
    return sorted((model for model in wanted if model.presence == "unloaded"), key=place)


def _victims(
    newcomer: ModelState, staying: list[ModelState], room: Mapping[str, int], rules: Swapping, top: int
) -> list[ModelState]:
    """Whoever would lose most is spared first: those that may not go yet, the busy, then the default."""

    def loss(model: ModelState) -> tuple[float, ...]:
        urgency = float("-inf") if model.priority is None else -model.priority
        return not _may_go(model, newcomer, rules, top), urgency, model.default, -model.idle_s

    spared, victims = [newcomer], list[ModelState]()
    for model in sorted(staying, key=loss, reverse=True):
        (spared if _fit([*spared, model], room) else victims).append(model)
    return victims


def _may_go(victim: ModelState, newcomer: ModelState, rules: Swapping, top: int) -> bool:
    if victim.priority == top or victim.presence == "unloaded":  # the latter is only now being loaded
        return False
    if newcomer.priority == top:
        return True
    if not _has_stayed(victim, rules):
        return False
    if newcomer.priority is None:
        idle_enough = rules.return_after_s is not None and victim.idle_s >= rules.return_after_s
        return victim.priority is None and idle_enough
    if victim.priority is None:
        return True
    return not victim.catching_up and (newcomer.priority < victim.priority or _overdue(newcomer, rules))


def _has_stayed(model: ModelState, rules: Swapping) -> bool:
    return model.presence == "loaded" and model.stayed_s >= rules.least_stay_s


def _overdue(model: ModelState, rules: Swapping) -> bool:
    return model.priority is not None and model.waited_s >= rules.longest_wait_s


def _fit(models: Collection[ModelState], room: Mapping[str, int]) -> bool:
    """One alone always does: the start-up check has seen to that, and nothing could be unloaded for it."""
    used = {name: [size for model in models if (size := model.needs.get(name, 0))] for name in room}
    return all(len(sizes) < 2 or sum(sizes) <= room[name] for name, sizes in used.items())
