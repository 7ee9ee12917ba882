"""The child's side of `llama.dry_run`."""

from dataclasses import replace
from pathlib import Path

from homeserve.llama.dry_run import DryRun
from homeserve.process.channel import answer_once
from homeserve.values.engine import EngineParams
from homeserve.values.errors import NoGpuError


def measure(path: Path, all_params: tuple[EngineParams, ...]) -> DryRun:
    import llama_cpp  # not at the top: by now the child is tied to its parent, should loading hang

    from homeserve.llama.native.context import Context, joint_allocations, open_side_context
    from homeserve.llama.native.devices import open_devices
    from homeserve.llama.native.model import load_model

    gpu_problem = None
    try:
        devices = tuple(open_devices(all_params[0].placement).values())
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


if __name__ == "__main__":
    answer_once(measure)
