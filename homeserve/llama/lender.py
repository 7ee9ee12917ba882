"""The process behind `homeserve lend`. It serves one borrower at a time."""

import ctypes
import os
import socket
import threading
from pathlib import Path

import psutil

from homeserve.hardware.host import read_ram
from homeserve.llama.lending import Lending, Offer
from homeserve.llama.native.devices import open_devices
from homeserve.llama.native.library import Handle, Pointer, backend_function, unbound
from homeserve.process.channel import connect_to_parent
from homeserve.values.errors import HomeserveError

_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 4}
_GetMemory = ctypes.CFUNCTYPE(None, Handle, ctypes.POINTER(ctypes.c_size_t), ctypes.POINTER(ctypes.c_size_t))
_GET_MEMORY_INDEX = 2  # a device starts with `ggml_backend_device_i`, whose third method is `get_memory`


def serve(offer: Offer) -> tuple[threading.Thread, Lending]:
    """Start llama.cpp's RPC server in a thread, and return once it listens."""
    cards = open_devices(offer.placement)
    size = ctypes.c_size_t
    start = backend_function(
        "RPC", "ggml_backend_rpc_start_server", None, ctypes.c_char_p, Handle, size, size, Handle
    )
    if start is None:
        raise HomeserveError("This engine was built without RPC. `homeserve engine install` replaces it.")
    handles = list(cards) or [_cpu_device()]
    address = f"{offer.host}:{offer.port}".encode()
    arguments = (address, None, offer.threads, len(handles), (Handle * len(handles))(*handles))
    server = threading.Thread(target=start, args=arguments, daemon=True)
    server.start()
    while server.is_alive():
        for connection in psutil.Process().net_connections("tcp4"):
            if connection.status == psutil.CONN_LISTEN:
                _enable_keepalive(connection.fd)
                return server, Lending(
                    connection.laddr.port, [c.label for c in cards.values()] or ["the CPU"]
                )
        server.join(0.02)
    raise HomeserveError(
        f"Cannot listen on port {offer.port} of {offer.host}: it is in use, or that is not an address of "
        "this box. Choose another with --port or --host."
    )


def _cpu_device() -> int:
    """Return the CPU device, patched to report the RAM that is really free. ggml reports all of it."""
    handle: int = unbound("ggml_backend_dev_by_type", Handle, ctypes.c_int)(0)
    methods = ctypes.cast(handle, ctypes.POINTER(_GetMemory))
    methods[_GET_MEMORY_INDEX] = _report_ram
    return handle


@_GetMemory  # type: ignore[untyped-decorator]
def _report_ram(_: int, free_bytes: Pointer, total_bytes: Pointer) -> None:
    ram = read_ram(Path("/"))
    free_bytes[0], total_bytes[0] = ram.free_bytes or 0, ram.total_bytes or 0


def _enable_keepalive(listening: int) -> None:
    """Turn on TCP keepalive, or a borrower that lost power would hold the only connection for ever."""
    with socket.socket(fileno=os.dup(listening)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            listener.setsockopt(socket.IPPROTO_TCP, option, value)


if __name__ == "__main__":
    parent = connect_to_parent()
    try:
        thread, lending = serve(parent.receive())
    except HomeserveError as error:
        parent.send(error)
    else:
        parent.send(lending)
        thread.join()
