"""Read the model and the box once, and ask llama.cpp once, to make a `Planner`. This blocks."""

import functools
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from homeserve.config.settings import DraftModel, Settings
from homeserve.config.units import MIB
from homeserve.hardware import Machine, read_machine
from homeserve.hardware.device import DeviceChoice, choose_device
from homeserve.llama.dry_run import DryRun, dry_run
from homeserve.models.companions import choose_drafter
from homeserve.models.header import DRAFTING
from homeserve.models.locate import ModelInfo, inspect_model, write_hollow
from homeserve.sizing import devices
from homeserve.sizing.budget import MemoryPlan
from homeserve.sizing.drafter import read_drafter
from homeserve.sizing.planner import Planner, without_cache_sizes
from homeserve.sizing.probe import PROBES, fit_layout
from homeserve.sizing.projector import survey_projector
from homeserve.sizing.shape import Shape, read_shape
from homeserve.values.engine import EngineParams, Held
from homeserve.values.errors import ConfigError, HomeserveError

_AMPLE_BYTES = 256 * MIB
_LARGEST_DRY_POOL_TOKENS = 4 * 1024**2  # a dry run still keeps real books for every cell


def survey(
    settings: Settings,
    model: ModelInfo | Shape,
    machine: Machine | None = None,
    *,
    vram_bytes: Sequence[int] = (),
    released: Held | None = None,
    quick: bool = False,
) -> Planner:
    """The planner is exact for the limits in `settings`, and close for any others.

    `vram_bytes` plans for cards of those sizes in place of the box's own. `released` is what a running daemon
    holds and would give back. `quick` skips the dry run on a CPU, where it could not change the verdict.
    """
    machine = machine or read_machine()
    with_drafter = functools.partial(_survey, settings, model, machine, vram_bytes, released, quick)
    named = isinstance(settings.speculation, DraftModel)
    if not (reference := choose_drafter(settings) if named or isinstance(model, ModelInfo) else None):
        return with_drafter(None)
    if named:
        return with_drafter(inspect_model(reference, DRAFTING))
    # The owner did not ask for the catalog's drafter, so no fault of it may stop the model.
    try:
        if (planner := with_drafter(inspect_model(reference, DRAFTING))).loads is not False:
            return planner
        problem = "llama.cpp cannot load it."
    except HomeserveError as error:
        problem = str(error)
    if (planner := with_drafter(None)).loads is False:
        return planner
    return replace(planner, notes=(*planner.notes, f"The model runs without its drafter: {problem}"))


def _survey(
    settings: Settings,
    model: ModelInfo | Shape,
    machine: Machine,
    vram_bytes: Sequence[int],
    released: Held | None,
    quick: bool,
    draft: ModelInfo | None,
) -> Planner:
    choice = DeviceChoice(gpu=True) if vram_bytes else choose_device(settings.device, machine)
    held, cards = released or Held(), devices.expected_cards(choice)
    lent = devices.expected_lent(settings.gpu.remote, held)
    projector, notes = (None, ()) if isinstance(model, Shape) else survey_projector(settings, model)
    shape = model if isinstance(model, Shape) else read_shape(model.name, model.header)
    planner = Planner(
        shape=shape,
        host=devices.released_host(devices.host_device(machine), cards, held),
        cards=lent + (devices.planned_cards(vram_bytes) or devices.released_cards(cards, held)),
        card_names=choice.names,
        cuda="cuda" in machine.backends,
        drafter=read_drafter(draft, shape) if draft else None,
        projector=projector,
        cores=machine.cpu.cores or 1,
        notes=(choice.problem, *notes) if choice.problem else notes,
    )
    plan = planner.plan(settings)
    if isinstance(model, Shape) or plan.params.pool_tokens > _LARGEST_DRY_POOL_TOKENS:
        return planner
    if quick and planner.shape.cache_source == "header" and not (planner.cards or draft) and _is_ample(plan):
        return planner
    try:
        with tempfile.TemporaryDirectory(prefix="homeserve-") as folder:
            path = write_hollow(model, Path(folder))
            draft_path = str(write_hollow(draft, Path(tempfile.mkdtemp(dir=folder)))) if draft else None

            def measure(params: EngineParams) -> DryRun:
                return dry_run(path, [replace(params, draft_model=params.draft_model and draft_path)])

            if planner.shape.cache_source != "header":
                layout = fit_layout(planner.shape.cache, dry_run(path, PROBES).allocations)
                planner = replace(planner, shape=replace(planner.shape, cache=layout))
            params = planner.plan(settings).params
            on_cpu = vram_bytes or any(device in held.devices for device in lent)
            run = measure(params.on_cpu() if on_cpu else params)
            if run.devices:  # llama.cpp has the last word on which there are
                cards = devices.released_cards(devices.with_driver_readings(run.devices, machine), held)
                planner = replace(planner, cards=cards, notes=notes)
                wanted = planner.plan(settings).params  # their readings can change the split and the extras
                if without_cache_sizes(wanted) != without_cache_sizes(params):
                    params, run = wanted, measure(wanted)
                if _lacks_expert_cache(planner, params, run):
                    planner = replace(planner, caches_experts=False)
                    params = planner.plan(settings).params
                    run = measure(params)
    except ConfigError:
        raise
    except HomeserveError as error:
        failure = f"{error} The daemon would fail too. Choose another model, or run `homeserve doctor`."
        return replace(planner, loads=False, notes=(*planner.notes, failure))

    if planner.shape.cache_source != "header":
        planner = replace(planner, shape=replace(planner.shape, cache_source="dry_run"))
    if run.gpu_problem and planner.notes == notes:
        planner = replace(planner, notes=(run.gpu_problem, *notes))
    return replace(planner.anchored(params, run.allocations[0], on_cards=bool(run.devices)), loads=True)


def _lacks_expert_cache(planner: Planner, params: EngineParams, run: DryRun) -> bool:
    """llama.cpp leaves it out, with no error, if it has rearranged the experts for the CPU's sake."""
    expected_bytes = sum(planner.expert_cache_bytes(params))
    predicted, measured = (
        sum(each.cache_bytes for each in held) for held in (planner.predict(params), run.allocations[0])
    )
    return 0 < expected_bytes // 2 < predicted - measured


def _is_ample(plan: MemoryPlan) -> bool:
    """The compute buffers could be thrice the prediction, and it would still fit."""
    return all((budget.left_bytes or 0) >= _AMPLE_BYTES + 2 * budget.compute_bytes for budget in plan.budgets)
