"""The doctor's checks of the service and the running daemon: whether they are up, and match the config."""

from collections.abc import Iterator
from importlib.metadata import version

from homeserve.config.image import in_image
from homeserve.config.settings import Settings
from homeserve.doctor.findings import Finding, failure, note, ok, warning
from homeserve.doctor.further_models import RELOAD, check_served
from homeserve.service.state import ServiceState
from homeserve.status import DaemonStatus

RESTART = "Restart it."


def check_service(service: ServiceState | None) -> Iterator[Finding]:
    if in_image():
        yield ok("service", "It runs in a container, whose restart policy decides whether it starts at boot.")
        return
    if service is None:
        yield note("service", "Not installed, so nothing starts at boot.", "Run `homeserve service install`.")
        return
    name = f"The {service.scope} service"
    said = f" It last said: {service.status_text}" if service.status_text else ""
    log = f"Read its log: `{service.journal_command}`."
    if service.stopped_by_config:
        restart = f"Mend the config, then run `{service.command('restart')}`."
        yield failure("service", f"{name} stopped because of its config.{said}", restart)
    elif service.failed:
        yield failure("service", f"{name} failed with status {service.exit_status}.{said}", log)
    elif service.active_state == "unknown":
        yield warning("service", f"{name} is installed, but systemd does not answer.")
        return
    elif service.active_state == "activating":
        yield note("service", f"{name} is starting.{said}")
    elif not service.active:
        yield warning("service", f"{name} is stopped.", f"Run `{service.command('start')}`.")
    elif service.restarts:
        yield warning("service", f"{name} is running, after {service.restarts} automatic restarts.", log)
    else:
        yield ok("service", f"{name} is running.")
    if not service.enabled:
        yield warning("service", "It will not start at boot.", f"Run `{service.command('enable')}`.")
    if not service.lingers:
        yield warning("service", "It stops when you log out.", "Run `loginctl enable-linger`.")


def check_daemon(status: DaemonStatus) -> Iterator[Finding]:
    if status.state == "restarting":
        yield failure("daemon", f"The engine is down. {status.detail}")
    elif status.state in ("loading", "draining"):
        yield note("daemon", f"It is {status.state}. {status.detail}".strip())
    else:
        doing = "Serving" if status.state == "ready" else "Asleep until a request needs"
        yield ok("daemon", f"{doing} {status.model}, with {status.slots} × {status.context:,} tokens.")
    yield from check_served(status)
    if status.recent.history_problem:
        yield warning("history", status.recent.history_problem)


def check_settings_in_use(status: DaemonStatus, settings: Settings) -> Iterator[Finding]:
    limits = settings.limits
    wanted_context = limits.context and min(limits.context, limits.pool or limits.context)
    running_and_wanted = {
        "version": (status.version, version("homeserve")),
        "`limits.slots`": (status.slots, limits.slots),
        "`limits.context`": (status.context, wanted_context or status.context),
        "`batching`": (status.batching, settings.batching),
    }
    stale = [
        f"{name} {has}, not {wants}" for name, (has, wants) in running_and_wanted.items() if has != wants
    ]
    if stale:
        same_version = status.version == version("homeserve")
        yield warning("daemon", f"It runs with {'; '.join(stale)}.", RELOAD if same_version else RESTART)
