"""How a command reaches a daemon: its Unix socket on the box, else a URL and a key."""

from homeserve.client.endpoint import Endpoint, Refused, Unreachable

__all__ = ["Endpoint", "Refused", "Unreachable"]
