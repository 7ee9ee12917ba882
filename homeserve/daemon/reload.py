"""Which settings a running daemon can take up, and which wait for a restart."""

from functools import reduce

from homeserve.config.settings import Settings

NEED_RESTART = (
    "model",
    "device",
    "threads",
    "batching",
    "chat_template",
    "speculation",
    "limits.slots",
    "limits.context",
    "limits.pool",
    "limits.step_tokens",
    "listen.host",
    "listen.port",
    "gpu",
    "memory",
)


def take_up(running: Settings, wanted: Settings) -> tuple[Settings, list[str]]:
    """The settings to run with from now on, and the changed keys that were left as they are."""
    postponed = [key for key in NEED_RESTART if _value(running, key) != _value(wanted, key)]
    return wanted.changed({key: _value(running, key) for key in postponed}), postponed


def _value(settings: Settings, key: str) -> object:
    return reduce(getattr, key.split("."), settings)
