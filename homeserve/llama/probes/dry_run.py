"""The child's side of `llama.dry_run`: make contexts without reading any weights, and measure them."""

from dataclasses import replace
from pathlib import Path

import llama_cpp

from homeserve.llama.dry_run import DryRun
from homeserve.llama.native.context import Context, PoolingContext, joint_allocations, open_side_context
from homeserve.llama.native.devices import open_devices
from homeserve.llama.native.model import load_model
from homeserve.values.engine import Allocation, Device, EngineParams, Placement
from homeserve.values.errors import NoGpuError
from homeserve.values.pictures import ProjectorUsage


def read_devices(placement: Placement) -> tuple[Device, ...]:
    return tuple(open_devices(placement).values())


def measure_chat_model(path: Path, all_params: tuple[EngineParams, ...]) -> DryRun:
    gpu_problem = None
    try:
        devices = read_devices(all_params[0].placement)
    except NoGpuError as error:
        gpu_problem, devices = str(error), ()
        all_params = tuple(each.on_cpu() for each in all_params)
    placement = all_params[0].placement
    model = load_model(path, placement, dry=True, mtp_head=all_params[0].mtp_head)
    measured = []
    for params in (replace(each, threads=1, placement=placement) for each in all_params):
        main = Context(model, params)
        side = open_side_context(main, params, dry=True)
        measured.append(tuple(joint_allocations(main, side)))
        for context in filter(None, (side, main)):
            llama_cpp.llama_free(context.pointer)
    return DryRun(devices, gpu_problem, tuple(measured))


def measure_embedder(path: Path, params: EngineParams, reranks: bool) -> list[Allocation]:
    model = load_model(path, params.placement, dry=True)
    return PoolingContext(model, replace(params, threads=1), reranks).allocations


def measure_projector(path: Path) -> ProjectorUsage:
    from homeserve.llama.native import projector  # it loads a further library

    return projector.measure_projector(path)
