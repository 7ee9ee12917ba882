"""Read what llama.cpp has allocated."""

import ctypes
from collections import defaultdict

from homeserve.engine.native.devices import device_name
from homeserve.engine.native.library import Handle, Pointer, unbound
from homeserve.values.geometry import HOST, Allocation

_CPU, _ACCELERATOR = 0, 3


class _Node(ctypes.Structure):
    """A node of libstdc++'s `std::map<buffer type, {model, context, compute}>`."""

    _fields_ = (
        ("colour", ctypes.c_int),
        *((link, Handle) for link in ("parent", "left", "right", "buffer_type")),
        *((size, ctypes.c_size_t) for size in ("weights", "cache", "compute")),
    )


class _Map(ctypes.Structure):
    _fields_ = (
        ("comparator", ctypes.c_size_t),
        ("colour", ctypes.c_int),
        *((link, Handle) for link in ("root", "leftmost", "rightmost")),
        ("count", ctypes.c_size_t),
    )


def allocations(context: Pointer) -> list[Allocation]:
    """Exact bytes for each device, host RAM first.

    Only a C++ function reports them. It returns a `std::map`, which is walked here; the nodes hold no
    pointers that we follow back to the map's header, so its having been copied does no harm.
    """
    nodes: dict[str, list[_Node]] = defaultdict(list, {HOST: []})
    pending = [unbound("_Z26llama_get_memory_breakdownPK13llama_context", _Map, Handle)(context).root]
    while pending:
        if address := pending.pop():
            node = _Node.from_address(address)
            pending += (node.left, node.right)
            nodes[_home(node.buffer_type)].append(node)
    return [
        Allocation(
            device,
            weights_bytes=sum(node.weights for node in buffers),
            cache_bytes=sum(node.cache for node in buffers),
            compute_bytes=sum(node.compute for node in buffers),
        )
        for device, buffers in nodes.items()
    ]


def _home(buffer_type: int) -> str:
    """Pinned buffers belong to a card and lie in RAM. Repacked weights lie there too, and do not say so."""
    device = unbound("ggml_backend_buft_get_device", Handle, Handle)(buffer_type)
    if not device or unbound("ggml_backend_buft_is_host", ctypes.c_bool, Handle)(buffer_type):
        return HOST
    in_ram = unbound("ggml_backend_dev_type", ctypes.c_int, Handle)(device) in (_CPU, _ACCELERATOR)
    return HOST if in_ram else device_name(device)
