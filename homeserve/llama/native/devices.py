"""Find the cards and lent devices that a placement names, and touch no others."""

import ctypes
import functools
import os
import socket
import struct
from collections.abc import Sequence

from homeserve.llama.native import library
from homeserve.llama.native.library import Handle, backend_function, unbound
from homeserve.values.engine import Device, Placement
from homeserve.values.errors import HomeserveError, NoGpuError

_GPU, _INTEGRATED_GPU = 1, 2
_NO_CARDS = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "HIP_VISIBLE_DEVICES": "-1",
    "ROCR_VISIBLE_DEVICES": "-1",
    "GGML_DISABLE_VULKAN": "1",
    "GGML_VK_VISIBLE_DEVICES": "",
}
_GREETING_S = 3.0
_HELLO, _CAPABILITY_BYTES = 14, 24  # the first command of ggml's RPC, and the size of its argument
_GREETING = struct.pack(f"<BQ{_CAPABILITY_BYTES}x", _HELLO, _CAPABILITY_BYTES)
_ANSWER_LENGTH = struct.pack("<Q", 4 + _CAPABILITY_BYTES)


class _Properties(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("description", ctypes.c_char_p),
        ("free", ctypes.c_size_t),
        ("total", ctypes.c_size_t),
        ("type", ctypes.c_int),
        ("id", ctypes.c_char_p),
        ("capabilities", ctypes.c_bool * 8),
    )


@functools.cache
def open_devices(placement: Placement) -> dict[int, Device]:
    """Return the devices by handle, in layer order. Lent ones come first, so the output is local.

    The first call starts llama.cpp, and so settles which cards this process can ever see.
    """
    os.environ.update(visibility(placement))
    library.start(cards_hidden=not placement.gpu)
    cards = _local_cards(placement.cards) if placement.gpu else {}
    return {handle: lent for address in placement.remote for handle, lent in _borrow(address).items()} | cards


def visibility(placement: Placement) -> dict[str, str]:
    """Return variables that hide all other cards, since even querying a CUDA card takes 500 MiB of it."""
    if not placement.gpu:
        return _NO_CARDS
    if "CUDA_VISIBLE_DEVICES" in os.environ or not placement.cards:
        return {}
    from homeserve.hardware.nvidia import card_uuids  # slow to import, and rarely needed

    uuids = card_uuids()
    if not all(card in uuids for card in placement.cards):
        return {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(uuids[card] for card in placement.cards)}


def device_name(handle: int) -> str:
    return str(unbound("ggml_backend_dev_name", ctypes.c_char_p, Handle)(handle).decode())


def _local_cards(names: Sequence[str]) -> dict[int, Device]:
    handle_at = unbound("ggml_backend_dev_get", Handle, ctypes.c_size_t)
    kind = unbound("ggml_backend_dev_type", ctypes.c_int, Handle)
    handles = map(handle_at, range(unbound("ggml_backend_dev_count", ctypes.c_size_t)()))
    cards = [handle for handle in handles if kind(handle) in (_GPU, _INTEGRATED_GPU)]
    error = library.take_error()  # it matters only if no backend found a card
    if not cards:
        cause = error or "its driver is not loaded, or the engine was built without it"
        raise NoGpuError(
            f"A GPU is expected, but llama.cpp finds none: {cause}. Run `homeserve doctor` for the fix, or "
            "set `device: cpu` to run without one."
        )
    if names:
        chosen = [_find_card(name, cards) for name in names]
    else:  # CUDA lists its fastest card first. The estimate and `gpu.split` go by PCI address.
        discrete = [card for card in cards if kind(card) == _GPU]
        chosen = sorted(discrete or cards, key=lambda card: _read(card).pci_address or "")
    return {card: _read(card) for card in chosen}


def _find_card(name: str, cards: list[int]) -> int:
    for index, card in enumerate(cards):
        if name.lower() in (str(index), device_name(card).lower()):
            return card
    for card in cards:
        if name.lower() == _read(card).pci_address:
            return card
    choices = ", ".join(f"{found.name} ({found.label})" for found in map(_read, cards))
    raise NoGpuError(
        f"llama.cpp finds no card {name}; it has {choices}. Change `device`, or set `device: cpu`."
    )


@functools.cache  # a lender serves one connection at a time, so a second greeting would hang
def _borrow(address: str) -> dict[int, Device]:
    add_server = backend_function("RPC", "ggml_backend_rpc_add_server", Handle, ctypes.c_char_p)
    if add_server is None:
        raise HomeserveError(
            "This engine was built without RPC, so it cannot use `gpu.remote`. "
            "`homeserve engine install` replaces it."
        )
    _greet_lender(address)  # llama.cpp itself would wait for ever
    if not (server := add_server(address.encode())):
        raise NoGpuError(
            f"The lent device at {address} cannot be used ({library.take_error()}). Run the same version of "
            "homeserve on both boxes."
        )
    handle_at = unbound("ggml_backend_reg_dev_get", Handle, Handle, ctypes.c_size_t)
    count = unbound("ggml_backend_reg_dev_count", ctypes.c_size_t, Handle)(server)
    return {handle: _read(handle, address) for handle in (handle_at(server, n) for n in range(count))}


def _greet_lender(address: str) -> None:
    """Check that `homeserve lend` answers there in time. Raises NoGpuError, since the box may come back."""
    host, _, port = address.rpartition(":")
    try:
        with socket.socket() as line:
            line.settimeout(_GREETING_S)
            line.connect((host, int(port)))
            line.sendall(_GREETING)
            if line.recv(4096).startswith(_ANSWER_LENGTH):
                return
        problem = "is not `homeserve lend` of this version"
    except TimeoutError:
        problem = f"gave no answer in {_GREETING_S:g} s: its box is off, or is lending to another homeserve"
    except OSError as error:
        problem = f"cannot be reached ({error.strerror})"
    raise NoGpuError(
        f"The lent device at {address} {problem}. Check `homeserve lend` and any tunnel to it, or remove it "
        "from `gpu.remote`."
    )


@functools.cache
def _read(handle: int, lender: str | None = None) -> Device:
    facts = _Properties()
    unbound("ggml_backend_dev_get_props", None, Handle, Handle)(handle, ctypes.byref(facts))
    return Device(
        name=facts.name.decode(),
        label=f"Lent by {lender}" if lender else facts.description.decode(),
        total_bytes=facts.total or None,
        free_bytes=facts.free if facts.total else None,  # a failed query gives 0 of 0
        unified=facts.type == _INTEGRATED_GPU,
        pci_address=facts.id.decode().lower() if facts.id else None,
        lender=lender,
    )
