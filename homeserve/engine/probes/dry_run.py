"""The child's side of `engine.dry_run`."""

from dataclasses import replace
from pathlib import Path

from homeserve.engine.channel import answer_once
from homeserve.engine.dry_run import DryRun
from homeserve.values.errors import NoGpuError
from homeserve.values.geometry import Geometry


def measure(path: Path, geometries: tuple[Geometry, ...]) -> DryRun:
    import llama_cpp  # not at the top: by now the child is tied to its parent, should loading hang

    from homeserve.engine.native.context import Context, joint_allocations, open_side_context
    from homeserve.engine.native.devices import open_devices
    from homeserve.engine.native.model import load_model

    gpu_problem = None
    try:
        devices = tuple(open_devices(geometries[0].placement).values())
    except NoGpuError as error:
        gpu_problem, devices = str(error), ()
        geometries = tuple(each.on_cpu() for each in geometries)
    placement = geometries[0].placement
    model = load_model(path, placement, dry=True, mtp_head=geometries[0].mtp_head)
    measured = []
    for geometry in (replace(each, threads=1, placement=placement) for each in geometries):
        main = Context(model, geometry)
        side = open_side_context(main, geometry, dry=True)
        measured.append(tuple(joint_allocations(main, side)))
        for context in filter(None, (side, main)):
            llama_cpp.llama_free(context.pointer)
    return DryRun(devices, gpu_problem, tuple(measured))


if __name__ == "__main__":
    answer_once(measure)
