"""Read what llama.cpp has allocated."""

import ctypes
from collections.abc import Iterator

from homeserve.llama.native.devices import device_name
from homeserve.llama.native.library import Handle, Pointer, unbound
from homeserve.values.engine import HOST, Allocation

_CPU, _ACCELERATOR = 0, 3


class _Node(ctypes.Structure):
    _fields_ = (("colour", ctypes.c_int), *((link, Handle) for link in ("parent", "left", "right", "key")))


class StdMap(ctypes.Structure):
    """The layout of libstdc++'s `std::map`. llama.cpp reports its memory only in such maps."""

    _fields_ = (
        ("comparator", ctypes.c_size_t),
        ("colour", ctypes.c_int),
        *((link, Handle) for link in ("root", "leftmost", "rightmost")),
        ("count", ctypes.c_size_t),
    )


def map_values(found: StdMap, sizes: int) -> Iterator[tuple[int, list[int]]]:
    """Yield each key with its sizes. Only links to children are followed, so a copy of the map will do."""
    pending = [found.root]
    while pending:
        if address := pending.pop():
            node = _Node.from_address(address)
            pending += (node.left, node.right)
            yield node.key, list((ctypes.c_size_t * sizes).from_address(address + ctypes.sizeof(node)))


def allocations(context: Pointer) -> list[Allocation]:
    """Return the exact bytes that a context and its model hold on each device, host RAM first."""
    held = {HOST: Allocation(HOST, 0, 0, 0)}
    breakdown = unbound("_Z26llama_get_memory_breakdownPK13llama_context", StdMap, Handle)(context)
    for buffer_type, sizes in map_values(breakdown, 3):
        more = Allocation(_memory_name(buffer_type), *sizes)
        held[more.device] = held[more.device] + more if more.device in held else more
    return list(held.values())


def _memory_name(buffer_type: int) -> str:
    """Name the memory that holds a buffer. A card's pinned buffers and repacked weights are in RAM."""
    device = unbound("ggml_backend_buft_get_device", Handle, Handle)(buffer_type)
    if not device or unbound("ggml_backend_buft_is_host", ctypes.c_bool, Handle)(buffer_type):
        return HOST
    in_ram = unbound("ggml_backend_dev_type", ctypes.c_int, Handle)(device) in (_CPU, _ACCELERATOR)
    return HOST if in_ram else device_name(device)
