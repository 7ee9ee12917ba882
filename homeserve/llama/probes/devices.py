"""The child's side of `llama.dry_run.read_devices`."""

from homeserve.process.channel import answer_once
from homeserve.values.engine import Device, Placement


def read(placement: Placement) -> tuple[Device, ...]:
    from homeserve.llama.native.devices import open_devices  # once tied to the parent

    return tuple(open_devices(placement).values())


if __name__ == "__main__":
    answer_once(read)
