"""A child's connection to its parent. Each message is a pickle, preceded by its length."""

import contextlib
import os
import pickle
import select
import socket
import struct
import sys
import traceback
import weakref
from collections.abc import Callable
from types import TracebackType
from typing import Any, Literal, NamedTuple, Protocol

from homeserve.orphans import die_with_parent, forbid_core_dumps
from homeserve.values.engine import Allocation, Device
from homeserve.values.errors import EngineError, HomeserveError, RequestError

_LENGTH = struct.Struct("<I")


class Loaded(NamedTuple):
    """A child's first message once it has loaded weights."""

    allocations: list[Allocation]
    devices: list[Device]
    rewinds: bool = True
    """Whether a chat model's cache can be rolled back to any token."""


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
        self._interrupts = os.eventfd(0)
        weakref.finalize(self, os.close, self._interrupts)
        self._poll.register(self._interrupts, select.POLLIN)

    def send(self, message: object) -> None:
        self._socket.sendall(frame(message))

    def receive(self, timeout_s: float | None = None) -> Any:
        """Return the next message, or None if none came in time. Raises EOFError if the other end is gone."""
        while (message := take_message(self._buffer)) is None:
            ready = dict(self._poll.poll(None if timeout_s is None else timeout_s * 1000))
            if self._socket.fileno() not in ready:
                if ready:
                    os.eventfd_read(self._interrupts)
                return None
            try:
                data = self._socket.recv(1 << 16)
            except ConnectionError:
                data = b""
            if not data:
                raise EOFError
            self._buffer += data
        return message

    def interrupt(self) -> None:
        """From any thread: make the present or the next `receive` give up waiting."""
        os.eventfd_write(self._interrupts, 1)


def connect_to_parent() -> Channel:
    """Call first in a module started by `process.child`. From here on it cannot outlive its parent."""
    descriptor, parent_pid = map(int, sys.argv[1:3])
    die_with_parent(parent_pid)
    forbid_core_dumps()
    sys.excepthook = _log_frames
    return Channel(socket.socket(fileno=descriptor))


def answer_once(answer: Callable[..., object]) -> None:
    """Run a child that `process.child.call` started: answer its one request."""
    parent = connect_to_parent()
    try:
        parent.send(answer(*parent.receive()))
    except EngineError as error:
        parent.send(HomeserveError(error.cause))  # the parent adds the advice
    except HomeserveError as error:
        parent.send(error)


class Answerer(Protocol):
    greeting: object

    def answer(self, question: Any) -> object:
        """Return the answer to one question, or raise RequestError."""


def answer_questions(start: Callable[[Any], Answerer]) -> None:
    """Run a `SubprocessExecutor`'s child: load, greet the parent, then answer until it disconnects."""
    parent = connect_to_parent()
    with contextlib.suppress(EOFError, ConnectionError):
        try:
            answerer = start(parent.receive())
        except HomeserveError as error:
            return parent.send(error)
        parent.send(answerer.greeting)
        while True:
            question = parent.receive()
            try:
                parent.send(answerer.answer(question))
            except RecursionError:
                parent.send(
                    RequestError("A schema or a call's arguments are nested too deeply. Flatten them.")
                )
            except RequestError as error:
                parent.send(error)
            del question  # free it while idle, since it may be megabytes


def log_to_parent(level: Literal["warning", "error"], text: str) -> None:
    """Write a line to the parent's log. If the child then dies, its first error is given as the cause."""
    print(f"{level}: {text}", file=sys.stderr, flush=True)


def _log_frames(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    """Log a traceback. Its message may quote a prompt, so it is left out unless a library failed to load."""
    traceback.print_tb(frames)
    loading = isinstance(error, ImportError | OSError) or str(error).startswith("Failed to load shared")
    log_to_parent("error", f"{kind.__name__}: {error}" if loading else kind.__name__)
