"""The child's side of `engine.dry_run.dry_run_embedder`."""

from dataclasses import replace
from pathlib import Path

from homeserve.engine.channel import answer_once
from homeserve.values.geometry import Allocation, Geometry


def measure(path: Path, geometry: Geometry, reranks: bool) -> list[Allocation]:
    # Not at the top: by now the child is tied to its parent, should loading hang.
    from homeserve.engine.native.memory import allocations
    from homeserve.engine.native.model import create_pooling_context, load_model

    model = load_model(path, geometry.placement, dry=True)
    return allocations(create_pooling_context(model, replace(geometry, threads=1), reranks))


if __name__ == "__main__":
    answer_once(measure)
