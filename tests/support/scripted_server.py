"""An OpenAI-compatible server with known timings, on an event loop whose clock jumps instead of waiting.

`simulate(server, coroutine)` runs both on that loop. They speak real HTTP over a socket pair, which delivers
at once, so a client measures exactly the scripted times however loaded the machine is.
"""

import asyncio
import contextlib
import json
import os
import selectors
import socket
from dataclasses import dataclass, field

from tests.support.readings import make_status

URL = "http://127.0.0.1:9"
"""Never dialled: the loop connects every client to the scripted server."""
CHARACTERS_PER_TOKEN = 4
TEMPLATE_TOKENS = 10
CUT = object()
"""In a script: hang up in the middle of the body."""


def chunk(text=None, finish=None, delta=None, **more):
    choice = {"delta": delta or ({"content": text} if text else {}), "finish_reason": finish}
    return {"choices": [choice], **more}


def usage(prompt, output, **more):
    return {"choices": [], "usage": {"prompt_tokens": prompt, "completion_tokens": output}, **more}


def prompt_tokens(messages):
    return TEMPLATE_TOKENS + sum(len(message["content"]) for message in messages) // CHARACTERS_PER_TOKEN


@dataclass
class Reply:
    """A script is pairs of a delay and an event: a chunk, raw bytes, or CUT."""

    script: list = field(default_factory=list)
    status: int = 200
    body: object = None


@dataclass
class ScriptedServer:
    """Gives the canned `replies` in turn. After them it acts as an engine with these costs."""

    replies: list = field(default_factory=list)
    models: tuple = ("scripted",)
    slots: int = 64
    context: int = 100_000
    prompt_token_s: float = 0.0001
    reply_token_s: object = lambda streams: 0.01
    is_homeserve: bool = False
    free_ram_bytes: object = lambda held_tokens: 8 * 2**30
    dies_above_tokens: int = 10**9
    strict: bool = False
    more_status: dict = field(default_factory=dict)
    bodies: list = field(default_factory=list)
    restarts: int = 0
    held: list = field(default_factory=list)
    _free_slots: object = None

    async def serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
            path = first.split()[1]
            if path == "/v1/models":
                _answer(writer, 200, {"data": [{"id": name} for name in self.models]})
            elif path == "/status" and self.is_homeserve:
                _answer(writer, 200, self.status())
            elif path == "/v1/chat/completions":
                body = json.loads(await reader.readexactly(int(headers["content-length"])))
                self.bodies.append({**body, "class": headers.get("x-homeserve-class")})
                await (_recite(writer, self.replies.pop(0)) if self.replies else self._generate(writer, body))
            else:
                _answer(writer, 404, {"error": "not found"})

    async def _generate(self, writer, body):
        prompt = prompt_tokens(body["messages"])
        if prompt >= self.context or (self.strict and "ignore_eos" in body):
            return _answer(writer, 400, {"error": {"message": "refused"}})
        output = min(body["max_tokens"], self.context - prompt)
        self._free_slots = self._free_slots or asyncio.Semaphore(self.slots)
        async with self._free_slots:
            self.held.append(prompt)
            try:
                writer.write(_STREAM_HEAD)
                await asyncio.sleep(prompt * self.prompt_token_s)
                if sum(self.held) > self.dies_above_tokens:
                    self.restarts += 1
                    return _send(writer, {"error": {"message": "The engine was ended by SIGKILL."}}, b"")
                for _ in range(output):
                    await asyncio.sleep(self.reply_token_s(len(self.held)))
                    _send(writer, chunk("word "))
                return _send(writer, chunk(finish="length"), usage(prompt, output), b"")
            finally:
                self.held.remove(prompt)

    def status(self):
        held = sum(self.held)
        pool = {"active_tokens": held, "cached_tokens": 0, "free_tokens": 0}
        return {
            **make_status(allocations=[]).model_dump(mode="json"),
            "slots": self.slots,
            "context": self.context,
            "pool_tokens": self.slots * self.context,
            "pid": os.getpid(),
            "pool": {**pool, "host_bytes": 0, "host_limit_bytes": 0},
            "totals": {"restarts": self.restarts},
            "hardware": {"ram": {"free_bytes": self.free_ram_bytes(held)}},
            **self.more_status,
        }


_STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def _answer(writer, status, body):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    writer.write(b"HTTP/1.1 %d Scripted\r\nContent-Length: %d\r\n\r\n%s" % (status, len(data), data))


def _send(writer, *events):
    """Empty bytes end the body."""
    for event in events:
        data = (
            event
            if isinstance(event, bytes)
            else f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()
        )
        if not writer.is_closing():
            writer.write(b"%x\r\n%s\r\n" % (len(data), data))


async def _recite(writer, reply):
    if reply.body is not None:
        return _answer(writer, reply.status, reply.body)
    writer.write(_STREAM_HEAD)
    for delay_s, event in reply.script:
        await asyncio.sleep(delay_s)
        if event is CUT:
            return None
        _send(writer, event)
    return _send(writer, b"data: [DONE]\n\n", b"")


class _JumpingSelector(selectors.DefaultSelector):
    now_s = 0.0

    def select(self, timeout=None):
        ready = super().select(0)
        if not ready:
            assert timeout is not None, "everything waits, and for nothing that will come"
            self.now_s += timeout
        return ready


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, find_server):
        self._jumping = _JumpingSelector()
        self._find_server = find_server
        self._serving = set()
        super().__init__(self._jumping)

    def time(self):
        return self._jumping.now_s

    async def create_connection(self, protocol_factory, host=None, port=None, *, sock=None, **_):
        if sock is None:
            sock, theirs = socket.socketpair()
            streams = await asyncio.open_connection(sock=theirs)
            self._serving.add(self.create_task(self._find_server().serve(*streams)))
        return await super().create_connection(protocol_factory, sock=sock)


def simulate(server, coroutine):
    """`server` may be a function that gives the one now running."""
    with asyncio.Runner(loop_factory=lambda: _Loop(server if callable(server) else lambda: server)) as runner:
        return runner.run(coroutine)
