"""The daemon's address as each kind of app sees it."""

import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

from homeserve.config.addresses import http_url, is_loopback

CONTAINERS_HOST = "host.docker.internal"
"""This box, as its containers name it."""

_EVERYWHERE = ("0.0.0.0", "::")
_CONTAINER_INTERFACES = ("docker", "br-", "veth", "podman", "cni", "virbr")


@dataclass(frozen=True, slots=True)
class Reach:
    """None where the daemon cannot be reached from."""

    this_box: str
    container: str | None
    network: str | None


def reach(host: str, port: int) -> Reach:
    if host in _EVERYWHERE:
        loopback = "127.0.0.1" if host == "0.0.0.0" else "::1"
        network = _network_address() or socket.gethostname()
        return Reach(*(http_url(name, port) for name in (loopback, CONTAINERS_HOST, network)))
    url = http_url(host, port)
    return Reach(url, None, None) if is_loopback(host) else Reach(url, url, url)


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
