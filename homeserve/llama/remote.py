"""Ask whether another box's `homeserve lend` answers, within a deadline. llama.cpp's client has none."""

import socket
import struct

from homeserve.values.errors import NoGpuError

_TIMEOUT_S = 3.0
_HELLO, _CAPABILITY_BYTES = 14, 24
_GREETING = struct.pack(f"<BQ{_CAPABILITY_BYTES}x", _HELLO, _CAPABILITY_BYTES)
_ANSWER_LENGTH = struct.pack("<Q", 4 + _CAPABILITY_BYTES)


def greet_lender(address: str) -> None:
    """Raises NoGpuError, since the other box may yet come back."""
    host, _, port = address.rpartition(":")
    try:
        with socket.socket() as line:
            line.settimeout(_TIMEOUT_S)
            line.connect((host, int(port)))
            line.sendall(_GREETING)
            if line.recv(4096).startswith(_ANSWER_LENGTH):
                return
        problem = "is not `homeserve lend` of this version"
    except TimeoutError:
        problem = f"gave no answer in {_TIMEOUT_S:g} s: its box is off, or is lending to another homeserve"
    except OSError as error:
        problem = f"cannot be reached ({error.strerror})"
    raise NoGpuError(
        f"The lent device at {address} {problem}. Check `homeserve lend` and any tunnel to it, or remove it "
        "from `gpu.remote`."
    )
