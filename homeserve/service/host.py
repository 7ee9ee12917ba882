"""The scope of the service (system or user), and helpers that run commands such as `systemctl`."""

import enum
import os
import pwd
import shlex
import subprocess
from pathlib import Path

import platformdirs

from homeserve.config.paths import system_root
from homeserve.values.errors import HomeserveError

NAME = "homeserve"
"""The name of the unit, and of the system service's user and group."""
COMMAND_TIMEOUT_S = 600


class Scope(enum.StrEnum):
    SYSTEM = "system"
    USER = "user"

    @property
    def unit_path(self) -> Path:
        base = system_root() / "etc" if self is Scope.SYSTEM else platformdirs.user_config_path()
        return base / "systemd" / self.value / f"{NAME}.service"

    @property
    def flags(self) -> tuple[str, ...]:
        return ("--user",) if self is Scope.USER else ()

    def systemctl(self, *arguments: str) -> tuple[str, ...]:
        return ("systemctl", *self.flags, *arguments)

    def journalctl(self, *arguments: str) -> tuple[str, ...]:
        return ("journalctl", "--user-unit" if self is Scope.USER else "-u", NAME, *arguments)

    def as_typed(self, *command: str) -> str:
        """Format a command as the owner would type it, with sudo for the system service."""
        return shlex.join(("sudo", *command) if self is Scope.SYSTEM else command)


def runs_systemd() -> bool:
    return (system_root() / "run/systemd/system").is_dir()


def current_user() -> str:
    try:
        return pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:  # a container may run under a bare number
        return str(os.geteuid())


def try_run(*command: str) -> subprocess.CompletedProcess[str]:
    """Run a command without raising. One that is missing or hangs gets the exit status 127."""
    try:
        return subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=COMMAND_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 127, "", str(error))


def run(*command: str) -> None:
    result = try_run(*command)
    if result.returncode:
        raise HomeserveError(f"`{shlex.join(command)}` failed: {error_text(result)}")


def error_text(result: subprocess.CompletedProcess[str]) -> str:
    return result.stderr.strip() or f"exit status {result.returncode}"
