"""Read the model and the box once, and ask llama.cpp once, to make a `Planner`. This blocks."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from homeserve.config.settings import Settings
from homeserve.config.units import MIB
from homeserve.engine.dryrun import dry_run, find_cards
from homeserve.hardware import Machine, read_machine
from homeserve.hardware.device import DeviceChoice, choose_device
from homeserve.models.locate import ModelInfo, write_hollow
from homeserve.sizing import allocation, devices
from homeserve.sizing.budget import Plan
from homeserve.sizing.devices import HOST, Device
from homeserve.sizing.planner import Planner
from homeserve.sizing.probe import PROBES, fit_layout
from homeserve.sizing.shape import Shape, read_shape
from homeserve.values.errors import ConfigError, HomeserveError
from homeserve.values.geometry import Allocation, Placement

_AMPLE_BYTES = 256 * MIB
_LARGEST_DRY_POOL_TOKENS = 4 * 1024**2  # a dry run still keeps real books for every cell


def survey(
    settings: Settings,
    model: ModelInfo | Shape,
    machine: Machine | None = None,
    *,
    vram_bytes: Sequence[int] = (),
    released: Sequence[Allocation] = (),
    quick: bool = False,
) -> Planner:
    """The planner is exact for the limits in `settings`, and close for any others.

    `vram_bytes` plans for cards of those sizes in place of the box's own. `released` is what a running daemon
    holds and would give back. `quick` skips the dry run where it could not change the verdict.
    """
    machine = machine or read_machine()
    choice = DeviceChoice(gpu=True) if vram_bytes else choose_device(settings.device, machine)
    planner = Planner(
        shape=model if isinstance(model, Shape) else read_shape(model.name, model.header),
        host=devices.host_device(machine),
        cards=devices.planned_cards(vram_bytes) or devices.expected_cards(choice),
        card_names=choice.names,
        cores=machine.cpu.cores or 1,
        notes=(choice.problem,) if choice.problem else (),
    )
    planner = _release_cards(_release_ram(planner, released), () if vram_bytes else released)
    plan = planner.plan(settings)
    if isinstance(model, Shape) or plan.geometry.pool_tokens > _LARGEST_DRY_POOL_TOKENS:
        return planner
    if quick and planner.shape.cache_source == "header" and _is_ample(plan):
        return planner
    try:
        with tempfile.TemporaryDirectory(prefix="homeserve-") as folder:
            path = write_hollow(model, Path(folder))
            if planner.shape.cache_source != "header":
                layout = fit_layout(planner.shape.cache, dry_run(path, PROBES).allocations)
                planner = replace(planner, shape=replace(planner.shape, cache=layout))
            geometry = planner.plan(settings).geometry
            run = dry_run(path, [replace(geometry, placement=Placement()) if vram_bytes else geometry])
    except ConfigError:
        raise
    except HomeserveError as error:
        failure = f"{error} The daemon would fail too. Choose another model, or run `homeserve doctor`."
        return replace(planner, loads=False, notes=(*planner.notes, failure))

    if planner.shape.cache_source != "header":
        planner = replace(planner, shape=replace(planner.shape, cache_source="dry_run"))
    if run.cards:  # llama.cpp has the last word on which cards there are
        planner = replace(planner, cards=devices.engine_cards(run.cards, machine), notes=())
        planner = _release_cards(planner, released)
    elif run.gpu_problem and not planner.notes:
        planner = replace(planner, notes=(run.gpu_problem,))
    return replace(planner.anchored(geometry, run.allocations[0], on_cards=bool(run.cards)), loads=True)


def engine_problem(device: str, machine: Machine) -> str | None:
    """Start the installed engine: why it cannot run on `device`, with the fix, or None if it can."""
    choice = choose_device(device, machine)
    try:
        run = find_cards(Placement(gpu=choice.gpu, cards=choice.names))
    except HomeserveError as error:
        return (
            choice.problem
            or f"The installed engine cannot start: {error} `homeserve engine install` replaces it."
        )
    return run.gpu_problem and (choice.problem or run.gpu_problem)


def _is_ample(plan: Plan) -> bool:
    """The compute buffers could be thrice the prediction, and it would still fit."""
    return all((budget.left_bytes or 0) >= _AMPLE_BYTES + 2 * budget.compute_bytes for budget in plan.budgets)


def _with_more_free(device: Device, more_bytes: int) -> Device:
    if device.free_bytes is None or device.total_bytes is None:
        return device
    return replace(device, free_bytes=min(device.total_bytes, device.free_bytes + more_bytes))


def _release_ram(planner: Planner, released: Sequence[Allocation]) -> Planner:
    """Weights in RAM are mapped from their file, so they already count as free."""
    if not released:
        return planner
    held = sum(each.cache_bytes + each.compute_bytes for each in released if each.device == HOST)
    if any(card.unified for card in planner.cards):
        held += sum(_card_bytes(each) for each in released if each.device != HOST)
    return replace(planner, host=_with_more_free(planner.host, held + allocation.daemon_bytes(planner.shape)))


def _release_cards(planner: Planner, released: Sequence[Allocation]) -> Planner:
    """Until llama.cpp has named the cards, they can only be paired with its allocations in order."""
    held = {each.device: _card_bytes(each) for each in released if each.device != HOST}
    if not held.keys() & {card.name for card in planner.cards}:
        held = {card.name: held[name] for card, name in zip(planner.cards, sorted(held), strict=False)}
    cards = (
        card if card.unified else _with_more_free(card, held.get(card.name, 0)) for card in planner.cards
    )
    return replace(planner, cards=tuple(cards))


def _card_bytes(held: Allocation) -> int:
    return held.weights_bytes + held.cache_bytes + held.compute_bytes + allocation.CARD_RUNTIME_BYTES
