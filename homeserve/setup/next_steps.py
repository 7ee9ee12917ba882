"""What to offer once a config has been saved."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from homeserve.config import paths
from homeserve.service.host import Scope, runs_systemd
from homeserve.service.install import install_command
from homeserve.service.state import find_service
from homeserve.setup.decisions import Setup
from homeserve.values.jobs import RequestClass

_APP_FOR: dict[RequestClass, tuple[str, str]] = {
    "voice": ("home-assistant", "Home Assistant"),
    "chat": ("open-webui", "Open WebUI"),
    "code": ("openai", "an editor, or any client of OpenAI's API"),
    "document": ("paperless", "Paperless-ngx"),
    "background": ("karakeep", "Karakeep"),
}


@dataclass(frozen=True, slots=True)
class NextStep:
    title: str
    detail: str
    command: tuple[str, ...]
    only_prints: bool = False
    """It changes nothing, so its output can be shown on the screen."""
    installs: bool = False


def _own_command(setup: Setup, *words: str) -> tuple[str, ...]:
    return (sys.executable, "-P", "-m", "homeserve", *words, "--config", str(setup.path))


def next_steps(setup: Setup) -> list[NextStep]:
    """Blocks while systemd is asked."""

    def install(scope: Scope, title: str, detail: str) -> NextStep:
        return NextStep(title, detail, tuple(install_command(scope, setup.path)), installs=True)

    if service := find_service():
        starts = [install(service.scope, "Restart the service", "It takes up these settings.")]
    else:
        serve = _own_command(setup, "serve")
        starts = [NextStep("Start it in this terminal", "It runs until you press Ctrl+C.", serve)]
        if runs_systemd():
            system = "It starts at boot, in a sandbox, under a user of its own. sudo asks for your password."
            starts[:0] = [
                install(Scope.SYSTEM, "Install the system service", system),
                install(Scope.USER, "Install a service of your own", "It runs as you, and needs no root."),
            ]
    connects = [
        NextStep(
            f"Connect {name}",
            _typed(setup, "connect", app),
            _own_command(setup, "connect", app),
            only_prints=True,
        )
        for use, (app, name) in _APP_FOR.items()
        if use in setup.uses
    ]
    return starts + connects


def _typed(setup: Setup, *words: str) -> str:
    named = () if setup.path == paths.config_path(None) else ("--config", str(setup.path))
    return shlex.join(("homeserve", *words, *named))


def parting_words(setup: Setup, backup: Path | None) -> list[str]:
    assert setup.chosen is not None
    proven = "proven" if setup.chosen.proven else "unproven"
    return [
        f"Saved {setup.path}: {setup.box.model.name}, {setup.chosen.limits}, {proven}.",
        *([f"The previous file is kept as {backup}."] if backup else []),
        f"Start it now:    {_typed(setup, 'serve')}",
        f"Start at boot:   {_typed(setup, 'service', 'install')}",
        f"Connect an app:  {_typed(setup, 'connect', 'APP')}",
    ]
