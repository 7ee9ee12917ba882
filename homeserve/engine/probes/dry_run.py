"""The child's side of `engine.dry_run`."""

from dataclasses import replace
from pathlib import Path

from homeserve.engine.channel import answer_once
from homeserve.engine.dry_run import DryRun
from homeserve.values.errors import NoGpuError
from homeserve.values.geometry import Geometry, Placement


def measure(path: Path, geometries: tuple[Geometry, ...]) -> DryRun:
    import llama_cpp  # not at the top: by now the child is tied to its parent, should loading hang

    from homeserve.engine.native.devices import open_devices
    from homeserve.engine.native.memory import allocations
    from homeserve.engine.native.model import create_context, load_model

    placement, gpu_problem = geometries[0].placement, None
    try:
        devices = tuple(open_devices(placement).values())
    except NoGpuError as error:
        placement, gpu_problem, devices = Placement(), str(error), ()
    model = load_model(path, placement, dry=True)
    measured = []
    for geometry in geometries:
        context = create_context(model, replace(geometry, threads=1))
        measured.append(tuple(allocations(context)))
        llama_cpp.llama_free(context)
    return DryRun(devices, gpu_problem, tuple(measured))


if __name__ == "__main__":
    answer_once(measure)
