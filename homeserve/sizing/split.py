"""Divide the layers among several devices by their bytes.

Left to itself llama.cpp counts layers, though with experts in RAM they differ many times over, and goes by
what is free at each load, so that a restart can differ from what was proven.
"""

from bisect import bisect_left
from collections.abc import Sequence

from homeserve.sizing.devices import usable_bytes
from homeserve.values.engine import Device

_FILLS = range(1, 10_000)  # thousandths of each device's room


def split_layers(
    layer_bytes: Sequence[int], devices: Sequence[Device], reserve_bytes: int
) -> tuple[int, ...]:
    """How many of the layers each device takes, in order. Each keeps `reserve_bytes` for other things.

    It goes by the devices' sizes, which never change, unless other programs have taken too much for that.
    """
    free = [max((device.free_bytes or 0) - reserve_bytes, 1) for device in devices]
    whole = [max(usable_bytes(device.total_bytes or 0) - reserve_bytes, 1) for device in devices]
    if not all(device.free_bytes for device in devices):
        return _fill_evenly(layer_bytes, [sum(layer_bytes)] * len(devices))
    counts = _local_first(layer_bytes, devices, whole)
    loads = (sum(layer_bytes[sum(counts[:n]) :][:count]) for n, count in enumerate(counts))
    if all(load <= room for load, room in zip(loads, free, strict=True)):
        return counts
    return _local_first(layer_bytes, devices, free)


def _local_first(layer_bytes: Sequence[int], devices: Sequence[Device], rooms: list[int]) -> tuple[int, ...]:
    """Lent devices come first in the order, and are slower: they take only what the cards cannot hold."""
    lent = sum(bool(device.lender) for device in devices)
    if not 0 < lent < len(devices):
        return _fill_evenly(layer_bytes, rooms)
    kept = sum(_pack(layer_bytes[::-1], rooms[lent:][::-1]))
    given = len(layer_bytes) - kept
    return _fill_evenly(layer_bytes[:given], rooms[:lent]) + _fill_evenly(layer_bytes[given:], rooms[lent:])


def _fill_evenly(layer_bytes: Sequence[int], rooms: list[int]) -> tuple[int, ...]:
    """The split in which the fullest device is least full."""

    def packed(fill: int) -> list[int]:
        return _pack(layer_bytes, [room * fill // 1000 for room in rooms])

    counts = packed(_FILLS.start + bisect_left(_FILLS, len(layer_bytes), key=lambda fill: sum(packed(fill))))
    return (*counts[:-1], len(layer_bytes) - sum(counts[:-1]))


def _pack(layer_bytes: Sequence[int], rooms: Sequence[int]) -> list[int]:
    counts, layer = [], 0
    for room in rooms:
        first = layer
        while layer < len(layer_bytes) and (room := room - layer_bytes[layer]) >= 0:
            layer += 1
        counts.append(layer - first)
    return counts
