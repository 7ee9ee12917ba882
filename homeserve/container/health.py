"""The container's health check. It runs twice a minute, perhaps on a slow processor, so it imports little."""

import json
import socket
from http.client import HTTPConnection, HTTPException
from pathlib import Path

from homeserve.config import paths
from homeserve.values.errors import HomeserveError

_TIMEOUT_S = 10


def check_health() -> str:
    """Return the daemon's state if it is healthy, or raise. A broken config does not affect this."""
    problem = "Nothing answers yet. The container's log shows how far the start has come."
    # A daemon that was killed may have left a socket under another port's name.
    for path in paths.socket_dir(paths.state_dir(paths.config_path())).glob(paths.SOCKET_PATTERN):
        try:
            health = _ask(path)
        except TimeoutError:
            problem = f"The daemon did not answer in {_TIMEOUT_S} s."
        except (OSError, HTTPException):
            continue
        else:
            if health["status"] == "ok":
                return health["state"]
            problem = f"It is {health['state']}. {health['detail']}".strip()
    raise HomeserveError(problem)


def _ask(path: Path) -> dict[str, str]:
    connection = HTTPConnection("localhost")
    with socket.socket(socket.AF_UNIX) as connection.sock:
        connection.sock.settimeout(_TIMEOUT_S)
        connection.sock.connect(str(path))
        connection.request("GET", "/health")
        with connection.getresponse() as response:
            return dict(json.load(response))
