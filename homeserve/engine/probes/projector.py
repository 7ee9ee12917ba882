"""The child's side of `engine.dry_run.dry_run_projector`."""

from pathlib import Path

from homeserve.engine.channel import answer_once
from homeserve.engine.picture_protocol import ProjectorUsage


def measure(path: Path) -> ProjectorUsage:
    from homeserve.engine.native.projector import measure_projector  # once tied to the parent

    return measure_projector(path)


if __name__ == "__main__":
    answer_once(measure)
