"""The service installer's checks: that the service's user can read its files, and that the daemon answers."""

import shlex
import time
from collections.abc import Callable

from homeserve.client import Endpoint
from homeserve.config import paths
from homeserve.service.deployment import Deployment
from homeserve.service.host import NAME, Scope, error_text, try_run
from homeserve.service.state import ServiceState, read_state
from homeserve.service.units import PROGRAM, bound_paths, gpu_groups, quoted
from homeserve.values.errors import ConfigError, HomeserveError

POLL_S = 0.25
JOURNAL_LINES = 15


def check_access(deployment: Deployment) -> None:
    """Raise unless the service's user can run Python and read the files. It is tried in a real sandbox."""
    sandbox = [
        f"User={NAME}",
        f"SupplementaryGroups={' '.join(gpu_groups())}",
        "ProtectHome=tmpfs",
        "PrivateTmp=yes",
        *(f"BindReadOnlyPaths={quoted(f'-{path}')}" for path in bound_paths(deployment)),
    ]
    properties = [f"--property={line}" for line in sandbox]
    as_service = ["systemd-run", "--quiet", "--wait", "--pipe", "--collect", *properties, "--"]
    if (result := try_run(*as_service, *PROGRAM, "--version")).returncode:
        raise HomeserveError(
            f"The user {NAME} cannot run {PROGRAM[0]} ({error_text(result)}). Let everyone read that "
            "Python, its environment and homeserve's code (`chmod -R a+rX FOLDER`), or install with --user."
        )
    config = [deployment.config_path] if deployment.new_config_text is None else []
    for path in (*config, *deployment.files):
        if (result := try_run(*as_service, "head", "-c0", str(path).replace("$", "$$"))).returncode:
            name = shlex.quote(str(path))
            raise HomeserveError(
                f"The user {NAME} cannot read {path} ({error_text(result)}). `namei -l {name}` shows which "
                f"part is closed: open it (`chmod a+rX`), add that user to its group (`sudo usermod -aG "
                f"GROUP {NAME}`), or move the file to {paths.system_models_dir()}. Then install again."
            )


def wait_until_serving(deployment: Deployment, say: Callable[[str], None]) -> None:
    """Wait until the service answers, or raise if it fails. systemd, not this, times out a stalled start."""
    said = ""
    while True:
        state = read_state(deployment.scope)
        if state.failed or not (state.active or state.changing):
            raise _start_failure(deployment.scope, state)
        if state.status_text not in ("", said) and not state.status_text.startswith("Stopping"):
            say(f"  {(said := state.status_text)}")
        if state.active:
            break
        time.sleep(POLL_S)
    socket_path = paths.socket_path(deployment.state_dir, deployment.settings.listen.port)
    Endpoint("http://localhost", socket_path=socket_path).get_json("/health")


def _start_failure(scope: Scope, state: ServiceState) -> HomeserveError:
    journal = try_run(*scope.journalctl("--no-pager", "--quiet", "-o", "cat", "-n", str(JOURNAL_LINES)))
    retrying = state.sub_state.startswith("auto-restart")
    lines = [
        f"The service is installed but did not start. {state.status_text}".strip(),
        *(f"  | {line}" for line in journal.stdout.splitlines()),
        *([f"systemd is trying again; `{state.command('stop')}` ends that."] if retrying else []),
        f"Mend the cause, then run `{state.command('restart')}`. The whole log: `{state.journal_command}`.",
    ]
    return (ConfigError if state.stopped_by_config else HomeserveError)("\n".join(lines))
