"""A child's end of the line to its parent. Messages are pickles behind a length."""

import pickle
import select
import socket
import struct
import sys
from typing import Any

from homeserve.orphans import die_with_parent

_LENGTH = struct.Struct("<I")


def frame(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def take_message(buffer: bytearray) -> Any:
    """Remove the first message from `buffer` and return it, or None if it is not whole yet."""
    if len(buffer) < _LENGTH.size:
        return None
    end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
    if len(buffer) < end:
        return None
    message = pickle.loads(buffer[_LENGTH.size : end])
    del buffer[:end]
    return message


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._buffer = bytearray()
        self._poll = select.poll()
        self._poll.register(connection, select.POLLIN)

    def send(self, message: object) -> None:
        self._socket.sendall(frame(message))

    def receive(self, timeout_s: float | None = None) -> Any:
        """The next message, or None if none began in time. Raises EOFError once the other end is gone."""
        while (message := take_message(self._buffer)) is None:
            if not self._poll.poll(None if timeout_s is None else timeout_s * 1000):
                return None
            try:
                data = self._socket.recv(1 << 16)
            except ConnectionError:
                data = b""
            if not data:
                raise EOFError
            self._buffer += data
        return message


def connect_to_parent() -> Channel:
    """Call first in a module started by `engine.child`. From here on it cannot outlive its parent."""
    descriptor, parent_pid = map(int, sys.argv[1:3])
    die_with_parent(parent_pid)
    return Channel(socket.socket(fileno=descriptor))
