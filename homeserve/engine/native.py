"""llama.cpp's devices, models and contexts. Import this only in a child process."""

import ctypes
import functools
import sys
from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import llama_cpp

from homeserve.values.errors import HomeserveError, NoGpuError
from homeserve.values.geometry import EXPERT_TENSORS, Allocation, Geometry, Placement

Pointer = Any

_DEVICE_KINDS = ("cpu", "gpu", "igpu", "accelerator", "meta")
_GGML_TYPES = {"f32": 0, "f16": 1, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "bf16": 30}
_LOG_ERROR = 4

_errors: deque[str] = deque(maxlen=8)
_borrowed: list[object] = []  # arrays that llama.cpp keeps pointers into


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    description: str
    kind: str
    pci_address: str | None
    free_bytes: int
    total_bytes: int
    handle: int


class _DeviceProperties(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
        ("free", ctypes.c_size_t),
        ("total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("id", ctypes.c_char_p),
        ("capabilities", ctypes.c_bool * 8),
    )


class _BufferOverride(ctypes.Structure):
    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


class _BreakdownNode(ctypes.Structure):
    """A node of libstdc++'s `std::map<buffer type, {model, context, compute}>`."""

    _fields_ = (
        ("colour", ctypes.c_int),
        *((link, ctypes.c_void_p) for link in ("parent", "left", "right", "buffer_type")),
        *((size, ctypes.c_size_t) for size in ("weights", "cache", "compute")),
    )


class _Breakdown(ctypes.Structure):
    _fields_ = (
        ("comparator", ctypes.c_size_t),
        ("colour", ctypes.c_int),
        *((link, ctypes.c_void_p) for link in ("root", "leftmost", "rightmost")),
        ("count", ctypes.c_size_t),
    )


@functools.cache
def unbound(name: str, result: Any, *arguments: Any) -> Any:
    """A function the bindings leave out. libllama's own handle is the one that shares its ggml registry."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, llama_cpp.llama_cpp._lib))


def _on_log(level: int, text: bytes, _: object) -> None:
    if level == _LOG_ERROR:
        _errors.append(text.decode(errors="replace").strip())
        print(_errors[-1], file=sys.stderr, flush=True)  # the parent quotes it if an abort follows


_log_hook = llama_cpp.llama_log_callback(_on_log)
llama_cpp.llama_log_set(_log_hook, None)
llama_cpp.llama_backend_init()


def take_error() -> str:
    """The first error logged since the last call: the later ones only repeat that it failed."""
    first = _errors[0] if _errors else "no reason given"
    _errors.clear()
    return first


def devices() -> list[Device]:
    """Only backends that this build was compiled with appear."""
    found = []
    for index in range(unbound("ggml_backend_dev_count", ctypes.c_size_t)()):
        handle = unbound("ggml_backend_dev_get", ctypes.c_void_p, ctypes.c_size_t)(index)
        facts = _DeviceProperties()
        unbound("ggml_backend_dev_get_props", None, ctypes.c_void_p, ctypes.c_void_p)(
            handle, ctypes.byref(facts)
        )
        name, description, kind = facts.name.decode(), facts.description.decode(), _DEVICE_KINDS[facts.type]
        address = facts.id.decode() if facts.id else None
        found.append(Device(name, description, kind, address, facts.free, facts.total, handle))
    return found


def choose_cards(placement: Placement, present: list[Device]) -> list[Device]:
    if not placement.gpu:
        return []
    cards = [device for device in present if device.kind in ("gpu", "igpu")]
    if not cards:
        raise NoGpuError(
            "A GPU is expected, but llama.cpp finds none: its driver is not loaded, or the engine was built "
            "without it. Run `homeserve doctor` for the fix, or set `device: cpu` to run without one."
        )
    if not placement.cards:
        return [card for card in cards if card.kind == "gpu"] or cards
    known = {
        name.lower(): card
        for index, card in enumerate(cards)
        for name in (str(index), card.name, card.pci_address)
        if name
    }
    if missing := [name for name in placement.cards if name.lower() not in known]:
        choices = ", ".join(f"{card.name} ({card.description})" for card in cards)
        raise NoGpuError(
            f"llama.cpp finds no card {missing[0]}; it has {choices}. Change `device`, or set `device: cpu`."
        )
    return [known[name.lower()] for name in placement.cards]


def load_model(path: Path, placement: Placement, *, dry: bool = False, vocab_only: bool = False) -> Pointer:
    """A dry model reads no weights: its contexts can be measured, but never decoded."""
    cards = choose_cards(placement, devices()) if placement.gpu else []
    params = llama_cpp.llama_model_default_params()
    params.vocab_only = vocab_only
    params.no_alloc = dry
    if dry or not cards:  # weights that are read rather than mapped can lie in huge pages
        params.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE

    handles = (ctypes.c_void_p * (len(cards) + 1))(*(card.handle for card in cards))
    params.devices = ctypes.addressof(handles)
    params.n_gpu_layers = (-1 if placement.gpu_layers is None else placement.gpu_layers) if cards else 0
    shares = (ctypes.c_float * llama_cpp.llama_max_devices())(*placement.split)
    params.tensor_split = shares
    overrides = (_BufferOverride * 2)()
    if placement.ram_expert_layers:
        layers = "|".join(map(str, range(placement.ram_expert_layers)))
        host = unbound("ggml_backend_cpu_buffer_type", ctypes.c_void_p)()
        overrides[0] = _BufferOverride(rf"blk\.({layers}){EXPERT_TENSORS}".encode(), host)
        params.tensor_buft_overrides = ctypes.addressof(overrides)
    _borrowed.extend((handles, shares, overrides))

    if model := llama_cpp.llama_model_load_from_file(bytes(path), params):
        return model
    raise HomeserveError(
        f"llama.cpp cannot load {path} ({take_error()}). If memory ran out, `homeserve estimate` says what "
        "fits; otherwise download the file again or choose another model."
    )


def create_context(model: Pointer, geometry: Geometry) -> Pointer:
    params = llama_cpp.llama_context_default_params()
    params.n_ctx = geometry.pool_tokens
    params.n_batch = params.n_ubatch = geometry.step_tokens
    params.n_seq_max = params.n_outputs_max = geometry.sequences
    params.n_threads = params.n_threads_batch = geometry.threads
    params.type_k = params.type_v = _GGML_TYPES[geometry.kv_type]
    params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_AUTO
    params.kv_unified, params.swa_full, params.no_perf = True, False, True
    if context := llama_cpp.llama_init_from_model(model, params):
        return context
    raise HomeserveError(
        f"llama.cpp cannot make a {geometry.kv_type} cache of {geometry.pool_tokens:,} tokens for this model "
        f"({take_error()}). `homeserve estimate` says what fits."
    )


def allocations(context: Pointer) -> list[Allocation]:
    """Exact bytes for each device, host RAM first.

    Only a C++ function reports them. It returns a `std::map`, which is walked here; the nodes hold no
    pointers that we follow back to the map's header, so its having been copied does no harm.
    """
    breakdown = unbound("_Z26llama_get_memory_breakdownPK13llama_context", _Breakdown, ctypes.c_void_p)
    device_of = unbound("ggml_backend_buft_get_device", ctypes.c_void_p, ctypes.c_void_p)
    is_host = unbound("ggml_backend_buft_is_host", ctypes.c_bool, ctypes.c_void_p)
    cards = {device.handle: device.name for device in devices() if device.kind in ("gpu", "igpu")}

    nodes: dict[str, list[_BreakdownNode]] = defaultdict(list, CPU=[])
    pending = [breakdown(context).root]
    while pending:
        if address := pending.pop():
            node = _BreakdownNode.from_address(address)
            pending += (node.left, node.right)
            card = None if is_host(node.buffer_type) else cards.get(device_of(node.buffer_type))
            nodes[card or "CPU"].append(node)
    return [
        Allocation(
            device,
            weights_bytes=sum(node.weights for node in buffers),
            cache_bytes=sum(node.cache for node in buffers),
            compute_bytes=sum(node.compute for node in buffers),
        )
        for device, buffers in nodes.items()
    ]
