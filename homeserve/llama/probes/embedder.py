"""The child's side of `llama.dry_run.dry_run_embedder`."""

from dataclasses import replace
from pathlib import Path

from homeserve.process.channel import answer_once
from homeserve.values.engine import Allocation, EngineParams


def measure(path: Path, params: EngineParams, reranks: bool) -> list[Allocation]:
    # Not at the top: by now the child is tied to its parent, should loading hang.
    from homeserve.llama.native.memory import allocations
    from homeserve.llama.native.model import create_pooling_context, load_model

    model = load_model(path, params.placement, dry=True)
    return allocations(create_pooling_context(model, replace(params, threads=1), reranks))


if __name__ == "__main__":
    answer_once(measure)
