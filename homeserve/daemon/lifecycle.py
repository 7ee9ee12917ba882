"""The daemon's life: check, load, serve, reload, drain."""

import asyncio
import logging
import signal
import socket
from collections.abc import Awaitable
from contextlib import AsyncExitStack

import uvloop

from homeserve.access import Gate
from homeserve.api.app import create_app
from homeserve.api.backend import Backend
from homeserve.api.guard import Guard
from homeserve.api.model_card import ModelCard
from homeserve.config.addresses import http_url
from homeserve.config.load import LoadedConfig
from homeserve.daemon.http_server import serving_http
from homeserve.daemon.preflight import Preflight, preflight
from homeserve.daemon.reload import take_up
from homeserve.daemon.sockets import bind_port, command_socket, explaining_bind
from homeserve.engine.supervisor import Engine
from homeserve.engine.tokenizing import Tokenizer
from homeserve.history.recorder import Recorder
from homeserve.service.notify import Notifier
from homeserve.values.errors import ConfigError, HomeserveError, NoGpuError

log = logging.getLogger(__name__)

DEVICE_POLL_S = 0.25


def run_daemon(loaded: LoadedConfig, notifier: Notifier, worker_module: str) -> None:
    """Returns once it has been told to stop and has drained. The quick checks come before the slow ones."""
    early_reloads: list[int] = []
    signal.signal(signal.SIGHUP, lambda number, _: early_reloads.append(number))
    gate = Gate(loaded.settings.listen, loaded.state_dir)
    with bind_port(loaded.settings.listen) as tcp:
        checked = preflight(
            loaded.settings, notifier.preparing("Finding the model and checking that it fits")
        )

        async def run() -> None:
            daemon = Daemon(loaded, checked, gate, notifier, worker_module)
            daemon.handle_signals()
            if early_reloads:
                asyncio.get_running_loop().call_soon(daemon.reload)
            await daemon.run(tcp)

        uvloop.run(run())


class Daemon:
    def __init__(
        self, loaded: LoadedConfig, checked: Preflight, gate: Gate, notifier: Notifier, worker_module: str
    ) -> None:
        settings, geometry, model = loaded.settings, checked.estimate.geometry, checked.model
        self._loaded = loaded
        self._estimate = checked.estimate
        self._gate = gate
        self._notifier = notifier
        self._engine = Engine(checked.model_path, geometry, settings, worker_module=worker_module)
        self._tokenizer = Tokenizer(checked.model_path, geometry.context_tokens, settings.chat_template)
        self._recorder = Recorder(loaded.state_dir, settings.history.requests)
        card = ModelCard.of(model.name, model.header, checked.model_path, geometry.context_tokens)
        self._backend = Backend(settings, card, self._engine, self._tokenizer, self._recorder)
        self._stop_signals: asyncio.Queue[None] = asyncio.Queue()

    def handle_signals(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGHUP, self.reload)
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop_signals.put_nowait, None)

    async def run(self, tcp: socket.socket) -> None:
        async with AsyncExitStack() as stack:
            stack.callback(self._recorder.close)
            stack.push_async_callback(self._tokenizer.close)
            stack.push_async_callback(self._engine.close)
            if await self._unless_stopped(self._come_up(tcp, stack)):
                await self._stop_signals.get()
            await self._drain()
            await self._engine.close()  # Before HTTP ends, so that any stream still open is told why.
        log.info("Stopped.")

    def reload(self) -> None:
        """All or nothing: a bad file changes no setting."""
        self._notifier.reloading()
        try:
            settings, postponed = take_up(self._backend.settings, self._loaded.reload().settings)
            self._gate.reconfigure(settings.listen)
        except HomeserveError as error:
            log.error("Kept the old settings. %s", error)
            self._notifier.reloaded(str(error))
            return
        self._backend.reconfigure(settings)
        log.info("Reloaded the settings and keys.")
        if postponed:
            log.warning("These changes take effect at the next restart: %s.", ", ".join(postponed))
        self._notifier.reloaded()

    async def _come_up(self, tcp: socket.socket, stack: AsyncExitStack) -> None:
        name, listen = self._backend.card.name, self._loaded.settings.listen
        port = self._backend.port = tcp.getsockname()[1]
        url = http_url(listen.host, port)
        with explaining_bind(listen):
            tcp.listen()
        unix = stack.enter_context(command_socket(self._loaded.state_dir, listen.port, port))
        app = Guard(create_app(self._backend), self._gate, on_capped=self._backend.record_refusal)
        await stack.enter_async_context(serving_http(app, [tcp, unix]))
        log.info("Listening on %s", url)
        following = asyncio.create_task(self._notifier.follow(self._backend, f"Serving {name} on {url}"))
        stack.callback(following.cancel)

        log.info("Loading %s.", name)
        await self._load()
        status = self._engine.status()
        log.info("%s", self._estimate.beside(status.allocations))
        log.info(
            f"Ready: {name} on {url}, with {status.slots} slots, "
            f"{status.context:,} tokens a conversation and a pool of {status.pool_tokens:,}."
        )

    async def _load(self) -> None:
        self._engine.start()
        try:
            await self._backend.start_tokenizer()
        except ConfigError:
            raise
        except HomeserveError:
            # The engine knows the cause better. A GPU build, for one, cannot be imported without its driver.
            await self._wait_for_engine()
            await self._backend.start_tokenizer()
        await self._wait_for_engine()

    async def _wait_for_engine(self) -> None:
        """A model that cannot be loaded ends the daemon. A GPU may yet appear, so the engine keeps trying."""
        try:
            await self._engine.wait_ready()
        except NoGpuError as error:
            log.error("%s Waiting for it; /health answers 503 until then.", error)
            while not self._engine.serving:
                await asyncio.sleep(DEVICE_POLL_S)

    async def _drain(self) -> None:
        drain_s = self._backend.settings.supervision.drain_s
        self._notifier.stopping(drain_s)
        status = self._engine.status()
        if status.requests:
            log.info("Stopping: open replies have %g s to finish. A second signal cuts them short.", drain_s)
        await self._unless_stopped(self._engine.drain())

    async def _unless_stopped(self, work: Awaitable[None]) -> bool:
        """Whether the work ended before the next stop signal, which cancels it."""
        working, stop = asyncio.ensure_future(work), asyncio.ensure_future(self._stop_signals.get())
        await asyncio.wait((working, stop), return_when=asyncio.FIRST_COMPLETED)
        stopped = stop.done()
        stop.cancel()
        working.cancel()
        await asyncio.wait((working,))
        if not working.cancelled():
            working.result()
        return not stopped
