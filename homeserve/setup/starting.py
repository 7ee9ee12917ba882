"""Start or reload the daemon at the end of setup, and ask it a first question to show that it works."""

import asyncio
import os
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from homeserve.client import Endpoint
from homeserve.client.reach import running_daemon
from homeserve.config import paths
from homeserve.config.image import in_image
from homeserve.config.load import LoadedConfig
from homeserve.service.host import Scope, runs_systemd
from homeserve.service.install import install_command
from homeserve.service.state import find_service
from homeserve.status import Reloaded
from homeserve.threads import in_thread
from homeserve.tuning.launcher import CHILD_COMMAND, kill_process_tree, last_error
from homeserve.values.errors import HomeserveError
from homeserve.values.text import format_duration

StartKind = Literal["system", "user", "reload", "terminal"]

QUESTION = "Say hello to your new household, in one sentence."
_ANSWER_TOKENS = 60
_POLL_S = 0.1


@dataclass(frozen=True, slots=True)
class StartOption:
    kind: StartKind
    title: str
    detail: str


_SYSTEM = StartOption(
    "system",
    "Install the system service",
    "It starts at boot, in a sandbox, under a user of its own. sudo asks for your password.",
)
_USER = StartOption("user", "Install a service of your own", "It runs as you, and needs no root.")
_RELOAD = StartOption("reload", "Have it take up these settings", "homeserve is running. Open replies go on.")
_TERMINAL = StartOption(
    "terminal", "Run it in this terminal", "After the wizard it runs on, until you press Ctrl+C."
)


def ways_to_start(loaded: LoadedConfig, config: Path) -> list[StartOption]:
    """List the ways in which the daemon can be started here, the best first. Blocks."""
    service = find_service()
    if service and (service.scope is Scope.SYSTEM) == paths.is_system_config(config):
        kind: StartKind = "system" if service.scope is Scope.SYSTEM else "user"
        return [
            StartOption(
                kind, "Restart the service", "Open replies finish, and then it takes up these settings."
            )
        ]
    if running_daemon(loaded):
        return [_RELOAD]
    if in_image():
        return []
    return [_SYSTEM, _USER, _TERMINAL] if runs_systemd() and not service else [_TERMINAL]


def check_can_start(kind: StartKind, loaded: LoadedConfig) -> None:
    """Raise now if the daemon cannot be started this way, before minutes are spent on measuring."""
    if kind == "reload" and not running_daemon(loaded):
        raise HomeserveError("homeserve is not running, so there is nothing to reload. Start it first.")
    if kind in ("system", "user") and not runs_systemd():
        raise HomeserveError("This box is not running systemd. Leave out --start, and run `homeserve serve`.")


def service_command(kind: StartKind, config: Path) -> list[str]:
    return install_command(Scope(kind), config)


@contextmanager
def interrupts_ignored() -> Iterator[None]:
    """Ignore Ctrl+C in this process only. It uses a handler, since children would inherit SIG_IGN."""
    before = signal.signal(signal.SIGINT, lambda number, frame: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


def install_service(kind: StartKind, config: Path) -> None:
    """Run `homeserve service install` on the terminal, where sudo may ask for a password."""
    command = service_command(kind, config)
    print(f"\n$ {shlex.join(command)}", flush=True)
    try:
        with interrupts_ignored():
            failed = subprocess.run(command, check=False).returncode
    except OSError as error:
        raise HomeserveError(f"Cannot run {command[0]}: {error.strerror}.") from None
    if failed:
        raise HomeserveError(f"The service did not start. To try again: {shlex.join(command)}")


def reload_daemon(loaded: LoadedConfig) -> None:
    """Have the running daemon reload its config. Raise if a change needs a restart. Blocks."""
    if Reloaded.model_validate(Endpoint.local(loaded).post_json("/reload")).postponed:
        raise HomeserveError(
            "It has the new settings, but takes a new address only at a start. Stop it where it runs, and "
            "then start it from here."
        )


class TerminalDaemon:
    """A daemon that runs as the wizard's child process, and dies with it."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    async def start(self, loaded: LoadedConfig) -> None:
        """Start the daemon, and return once it is ready."""
        self.stop()
        with tempfile.NamedTemporaryFile(prefix="homeserve-log-") as log:
            process = self._process = subprocess.Popen(
                [*CHILD_COMMAND, str(os.getpid()), "serve", "--config", str(loaded.path)],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            while process.poll() is None:
                status = await in_thread(lambda: running_daemon(loaded))
                if (status.get("pid"), status.get("state")) == (process.pid, "ready"):
                    return
                if status.get("state") == "restarting":
                    self.stop()
                    raise HomeserveError(f"The model did not load. {status['detail']}")
                await asyncio.sleep(_POLL_S)
            raise HomeserveError(last_error(Path(log.name)) or "It stopped at once. Try `homeserve doctor`.")

    def stop(self) -> None:
        if self._process:
            kill_process_tree(self._process)
            self._process = None


@dataclass(frozen=True, slots=True)
class Answer:
    text: str
    took_s: float
    key_name: str | None

    @property
    def how(self) -> str:
        return f"in {format_duration(self.took_s)}" + (
            f", to the key of {self.key_name}" if self.key_name else ""
        )


async def ask_for_a_greeting(endpoint: Endpoint, key_name: str | None) -> Answer:
    body = {
        "model": "homeserve",
        "messages": [{"role": "user", "content": QUESTION}],
        "max_tokens": _ANSWER_TOKENS,
        "reasoning_effort": "none",
    }
    began_s = time.monotonic()
    with endpoint.translating_errors():
        async with endpoint.async_client(timeout_s=None) as http:
            reply = endpoint.json_of(await http.post("/v1/chat/completions", json=body))
    message = reply["choices"][0]["message"]
    text = message.get("content") or message.get("reasoning_content") or ""  # some models always think first
    return Answer(" ".join(text.split()), time.monotonic() - began_s, key_name)
