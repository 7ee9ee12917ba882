"""Read the installed service's state from systemd."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from homeserve.config.paths import is_present, system_root
from homeserve.service.host import NAME, Scope, current_user, try_run
from homeserve.service.units import hidden_paths
from homeserve.values.errors import ConfigError

PROPERTIES = "ActiveState,SubState,UnitFileState,StatusText,ExecMainStatus,NRestarts,MainPID,Job"


@dataclass(frozen=True)
class ServiceState:
    scope: Scope
    active_state: str
    """systemd's word, such as `active`, `activating` or `failed`; `unknown` if it could not be asked."""
    sub_state: str
    enabled: bool
    status_text: str
    """The daemon's last status line, which outlives it."""
    exit_status: int
    restarts: int
    main_pid: int | None
    changing: bool
    """Whether a start or a stop is queued or under way."""
    lingers: bool
    """False for a user service that would stop at logout and not start at boot."""
    bound_paths: tuple[Path, ...]

    @property
    def active(self) -> bool:
        return self.active_state in ("active", "reloading")

    @property
    def failed(self) -> bool:
        """Whether the last start or run went wrong, even if systemd will try again."""
        return self.active_state == "failed" or self.sub_state.startswith("auto-restart")

    @property
    def stopped_by_config(self) -> bool:
        return self.failed and self.exit_status == ConfigError.exit_code

    @property
    def journal_command(self) -> str:
        return self.scope.as_typed(*self.scope.journalctl("-e"))

    def command(self, verb: str) -> str:
        """Return the command that the owner types to start, stop, restart, reload or enable the service."""
        return self.scope.as_typed(*self.scope.systemctl(verb, NAME))

    def hides(self, path: Path) -> bool:
        """Return whether the service's sandbox hides this file from the daemon."""
        return self.scope is Scope.SYSTEM and any(
            not any(needed.is_relative_to(bound) for bound in self.bound_paths)
            for needed in hidden_paths([path])
        )


def find_service() -> ServiceState | None:
    """Return the state of the system service if it is installed, else of this user's, else None."""
    installed = (scope for scope in Scope if is_present(scope.unit_path))
    return next((read_state(scope) for scope in installed), None)


def read_state(scope: Scope) -> ServiceState:
    shown = try_run(*scope.systemctl("show", NAME, f"--property={PROPERTIES}")).stdout
    values = dict(line.split("=", 1) for line in shown.splitlines() if "=" in line)
    return ServiceState(
        scope=scope,
        active_state=values.get("ActiveState", "unknown"),
        sub_state=values.get("SubState", ""),
        enabled=values.get("UnitFileState") == "enabled",
        status_text=values.get("StatusText", ""),
        exit_status=int(values.get("ExecMainStatus", 0)),
        restarts=int(values.get("NRestarts", 0)),
        main_pid=int(values.get("MainPID", 0)) or None,
        changing=bool(values.get("Job")),
        lingers=scope is Scope.SYSTEM or user_lingers(),
        bound_paths=_bound_paths(scope),
    )


def user_lingers() -> bool:
    return (system_root() / "var/lib/systemd/linger" / current_user()).exists()


def _bound_paths(scope: Scope) -> tuple[Path, ...]:
    # From the unit and its drop-ins, since `systemctl show` prints paths with spaces ambiguously.
    lines = try_run(*scope.systemctl("cat", NAME)).stdout.splitlines()
    values = (line.partition("=")[2] for line in lines if line.startswith("BindReadOnlyPaths="))
    return tuple(
        Path(word.removeprefix("-").replace("%%", "%")) for value in values for word in shlex.split(value)
    )
