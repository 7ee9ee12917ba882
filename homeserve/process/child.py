"""Start a module as a child process and talk to it. The module begins with `channel.connect_to_parent`."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

from homeserve.process.channel import Channel, frame, take_message
from homeserve.values.errors import HomeserveError
from homeserve.values.text import inert

log = logging.getLogger(__name__)

_LINE_CHARACTERS = 500
_LAST_WORDS_S = 5.0  # what a child said earlier than this before its end is not the cause


class ChildError(HomeserveError):
    """A child process ended or fell silent before it answered."""


def _command(module: str, connection: socket.socket) -> list[str]:
    return [sys.executable, "-P", "-m", module, str(connection.fileno()), str(os.getpid())]


def _options(
    connection: socket.socket, variables: Mapping[str, str], files: Sequence[int] = ()
) -> dict[str, Any]:
    defaults = {
        "GGML_NO_BACKTRACE": "1",  # or an abort forks a debugger
        "GGML_VK_KEEPALIVE": "2",  # seconds; a Radeon with no display suspends after 5, and evicts the model
        "GOMP_SPINCOUNT": "3000",  # a waiting thread soon sleeps, in case the one it waits for needs its core
        "OPENBLAS_NUM_THREADS": "1",  # numpy's idle threads would compete with llama.cpp's
    }
    imports = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    return {
        "env": {**defaults, **os.environ, **imports, **variables},
        "pass_fds": [connection.fileno(), *files],
        "stdin": subprocess.DEVNULL,
        "stdout": subprocess.DEVNULL,
        "start_new_session": True,  # Ctrl-C is for the parent, which may want to drain first
    }


def describe_end(code: int, last_lines: Sequence[str] = ()) -> str:
    """CUDA logs its reason, then two more errors, then aborts with a bare "CUDA error"."""
    how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    errors = [line.removeprefix("error: ") for line in last_lines if line.startswith("error: ")]
    others = [line.strip() for line in last_lines if not line.startswith("warning: ")]
    causes = errors[:1] or others[-1:]
    return f"{how} ({causes[0]})" if causes else how


def _lines(stderr: bytes) -> list[str]:
    return [inert(line[:_LINE_CHARACTERS]) for line in stderr.decode(errors="replace").splitlines() if line]


def call(module: str, request: object, timeout_s: float, variables: Mapping[str, str] = {}) -> Any:
    """Put one question to a child of its own, and block until it answers, or raises HomeserveError."""
    ours, theirs = socket.socketpair()
    with ours, tempfile.TemporaryFile() as stderr:
        with theirs:
            process = subprocess.Popen(_command(module, theirs), stderr=stderr, **_options(theirs, variables))
        try:
            channel = Channel(ours)
            channel.send(request)
            answer = channel.receive(timeout_s)
        except (EOFError, ConnectionError):
            code = process.wait()
            stderr.seek(0)
            raise ChildError(f"llama.cpp {describe_end(code, _lines(stderr.read()))}.") from None
        finally:
            process.kill()
            process.wait()
    if answer is None:
        raise ChildError(f"llama.cpp did not answer within {timeout_s:g} s.")
    if isinstance(answer, HomeserveError):
        raise answer
    return answer


class _Inbox(asyncio.Protocol):
    def __init__(self, on_message: Callable[[Any], None]) -> None:
        self._on_message = on_message
        self._buffer = bytearray()
        self.closed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        while (message := take_message(self._buffer)) is not None:
            self._on_message(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


class Child:
    """A long-lived child, seen from an event loop. What it writes to standard error goes to the log."""

    living: ClassVar[set[int]] = set()
    """The ids of all that have not ended."""

    def __init__(
        self, name: str, process: asyncio.subprocess.Process, line: asyncio.Transport, inbox: _Inbox
    ) -> None:
        self._name = name
        self.pid = process.pid
        self.living.add(self.pid)
        self._process = process
        self._line = line
        self._inbox = inbox
        self._end = asyncio.create_task(self._watch())

    @classmethod
    async def start(
        cls,
        module: str,
        on_message: Callable[[Any], None],
        variables: Mapping[str, str] = {},
        files: Sequence[int] = (),
    ) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *_command(module, theirs), stderr=subprocess.PIPE, **_options(theirs, variables, files)
            )
        loop = asyncio.get_running_loop()
        line, inbox = await loop.create_unix_connection(lambda: _Inbox(on_message), sock=ours)
        return cls(module.rpartition(".")[2], process, line, inbox)

    def send(self, message: object) -> None:
        """Never blocks. A message to a child that has ended is dropped; `wait` reports the end."""
        if not self._line.is_closing():
            self._line.write(frame(message))

    @property
    def exit_code(self) -> int | None:
        return self._process.returncode

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            self._process.kill()

    async def wait(self) -> str:
        """Return once the child has ended and its last message is delivered, saying how it ended."""
        return await asyncio.shield(self._end)

    async def _watch(self) -> str:
        assert self._process.stderr
        said: deque[tuple[float, str]] = deque(maxlen=50)
        unfinished = b""
        while data := await self._process.stderr.read(1 << 16):
            finished, _, unfinished = (unfinished[:_LINE_CHARACTERS] + data).rpartition(b"\n")
            for line in _lines(finished):
                said.append((time.monotonic(), line))
                self._log(line)
        code = await self._process.wait()
        self.living.discard(self.pid)
        await self._inbox.closed.wait()
        since_s = time.monotonic() - _LAST_WORDS_S
        return describe_end(code, [line for said_s, line in said if said_s > since_s] + _lines(unfinished))

    def _log(self, line: str) -> None:
        level = logging.WARNING if line.startswith("warning: ") else logging.ERROR
        log.log(level, "%s: %s", self._name, line.removeprefix("warning: ").removeprefix("error: "))
