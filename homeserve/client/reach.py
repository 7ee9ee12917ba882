"""Work out the daemon's URL as seen from this machine, from its containers and from the network."""

import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from homeserve.client.endpoint import Endpoint, Refused, Unreachable
from homeserve.config.addresses import http_url, is_loopback, local_url
from homeserve.config.load import LoadedConfig
from homeserve.config.settings import Listen
from homeserve.values.errors import UsageError

CONTAINERS_HOST = "host.docker.internal"
"""The name by which containers reach their host."""

_EVERYWHERE = ("0.0.0.0", "::")
_CONTAINER_INTERFACES = ("docker", "br-", "veth", "podman", "cni", "virbr")


@dataclass(frozen=True, slots=True)
class DaemonUrls:
    """The daemon's URL from each place, or None if it cannot be reached from there."""

    this_box: str
    container: str | None
    network: str | None


def reach(host: str, port: int) -> DaemonUrls:
    if host in _EVERYWHERE:
        network = _network_address() or socket.gethostname()
        return DaemonUrls(local_url(host, port), http_url(CONTAINERS_HOST, port), http_url(network, port))
    url = http_url(host, port)
    return DaemonUrls(url, None, None) if is_loopback(host) else DaemonUrls(url, url, url)


def running_daemon(loaded: LoadedConfig) -> dict[str, Any]:
    """The running daemon's `/status`, or {} if there is none. Its flags may differ from the config."""
    endpoint = Endpoint.local(loaded)
    try:
        return endpoint.get_json("/status") if endpoint.socket_path else {}
    except (Unreachable, Refused):
        return {}


def effective_listen(listen: Listen, status: dict[str, Any]) -> Listen:
    """Fill in the host and port from the daemon's status, where the config does not set them."""
    chosen = listen.model_fields_set - ({"port"} if listen.port == 0 else set())
    listen = listen.model_copy(
        update={key: status[key] for key in {"host", "port"} - chosen if key in status}
    )
    if listen.port == 0:
        raise UsageError(
            "`listen.port` is 0, so each start takes another port. Set one, or start the daemon."
        )
    return listen


def pending_restart(listen: Listen, status: dict[str, Any]) -> str | None:
    """A warning if the running daemon does not yet listen where the config says, or else None."""
    if status and (status["port"] != listen.port or is_loopback(status["host"]) > is_loopback(listen.host)):
        running = http_url(status["host"], status["port"])
        return f"This will not work until the daemon is restarted: it still listens on {running}."
    return None


def _network_address() -> str | None:
    """The IPv4 address of the interface with the default route, else of any that is not for containers."""
    found = {
        name: address.address
        for name, addresses in psutil.net_if_addrs().items()
        for address in reversed(addresses)
        if address.family == socket.AF_INET and not is_loopback(address.address)
    }
    others = [name for name in found if not name.startswith(_CONTAINER_INTERFACES)]
    return next((found[name] for name in (*_default_interfaces(), *others) if name in found), None)


def _default_interfaces() -> list[str]:
    try:
        routes = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
    except OSError:
        return []
    return [route[0] for route in routes if route[1:2] == ["00000000"]]
