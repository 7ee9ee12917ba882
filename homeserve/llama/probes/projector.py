"""The child's side of `llama.dry_run.dry_run_projector`."""

from pathlib import Path

from homeserve.process.channel import answer_once
from homeserve.values.pictures import ProjectorUsage


def measure(path: Path) -> ProjectorUsage:
    from homeserve.llama.native.projector import measure_projector  # once tied to the parent

    return measure_projector(path)


if __name__ == "__main__":
    answer_once(measure)
