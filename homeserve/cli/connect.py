"""`homeserve connect APP`."""

import difflib
import json
import re
import textwrap
from dataclasses import asdict
from typing import Annotated, Any

import typer

from homeserve.access import KeyStore, Rights
from homeserve.cli.key import add_key
from homeserve.cli.options import Flags, JsonFlag, takes
from homeserve.client import Endpoint, Refused, Unreachable
from homeserve.client.apps import APPS, Connection, Instruction
from homeserve.client.reach import Reach, reach
from homeserve.config.addresses import is_loopback
from homeserve.config.load import LoadedConfig
from homeserve.config.settings import Listen
from homeserve.models.locate import inspect_model
from homeserve.sizing.planner import DEFAULT_CONTEXT_TOKENS
from homeserve.values.errors import UsageError

app = typer.Typer()

_KEY_TO_FILL_IN = "YOUR-KEY"
_WIDTH = 78


@app.command()
@takes("config", "host", "port", "url", "api_key")
def connect(
    flags: Flags,
    typed: Annotated[str, typer.Argument(metavar="APP", help=f"One of {', '.join(APPS)}.")] = "",
    new_key: Annotated[
        bool, typer.Option("--new-key", help="Add a key with the rights that suit the app, and fill it in.")
    ] = False,
    container: Annotated[
        bool, typer.Option("--container", help="Fill in the address that a container on this box sees.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Print the settings to paste into an app. Give --url if it goes through a reverse proxy."""
    name = _app_name(typed)
    loaded = flags.load()
    status = _running_daemon(loaded)
    listen = _where_it_listens(loaded.settings.listen, status)
    addresses = reach(listen.host, listen.port)
    url = (addresses.container if container else addresses.network) or addresses.this_box
    if flags.url:
        url = Endpoint.remote(flags.url).url
    model, context_tokens = (status["model"], status["context"]) if status else _what_is_configured(loaded)
    # Last, so that no failure can come between making a key and showing it.
    key = _add_key_for(name, loaded) if new_key else flags.api_key or _stand_in_key(loaded, listen)
    server = Connection(url, key, model, context_tokens)
    steps = APPS[name].steps(server)
    notes = _notes(name, server, addresses)
    if as_json:
        report = {"app": name, **asdict(server), "addresses": asdict(addresses), "notes": notes}
        print(json.dumps({**report, "steps": [asdict(step) for step in steps]}, indent=2))
        return
    shown = [*steps, _address_step(addresses), *map(Instruction, notes)]
    print("\n\n".join([APPS[name].title, *map(_as_text, shown)]))


def _app_name(typed: str) -> str:
    by_letters = {name.replace("-", ""): name for name in APPS}
    letters = re.sub("[^a-z]", "", typed.lower()).removesuffix("ngx")
    if letters in by_letters:
        return by_letters[letters]
    nearest = [by_letters[word] for word in difflib.get_close_matches(letters, by_letters, n=1)]
    problem = f"There are no settings for {typed!r}." if typed else "Name an app."
    advice = f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(APPS)}."
    raise UsageError(f"{problem} {advice}")


def _running_daemon(loaded: LoadedConfig) -> dict[str, Any]:
    """Its status, or nothing. The flags it was started with may have overridden the config."""
    endpoint = Endpoint.local(loaded)
    try:
        return endpoint.get_json("/status") if endpoint.socket_path else {}
    except (Unreachable, Refused):
        return {}


def _where_it_listens(listen: Listen, status: dict[str, Any]) -> Listen:
    """What the owner has set comes first, since it may be waiting for a restart."""
    chosen = listen.model_fields_set - ({"port"} if listen.port == 0 else set())
    listen = listen.model_copy(
        update={key: status[key] for key in {"host", "port"} - chosen if key in status}
    )
    if listen.port == 0:
        raise UsageError(
            "`listen.port` is 0, so each start takes another port. Set one, or start the daemon."
        )
    return listen


def _what_is_configured(loaded: LoadedConfig) -> tuple[str, int]:
    """The model's name and its context."""
    model = inspect_model(loaded.settings.model)
    usual = min(DEFAULT_CONTEXT_TOKENS, model.header.trained_tokens or DEFAULT_CONTEXT_TOKENS)
    return model.name, loaded.settings.limits.context or usual


def _add_key_for(name: str, loaded: LoadedConfig) -> str:
    suited = APPS[name]
    rights = Rights(
        default_class=suited.default_class, highest_class=suited.highest_class, front_end=suited.front_end
    )
    return add_key(loaded.state_dir, name, rights)


def _stand_in_key(loaded: LoadedConfig, listen: Listen) -> str | None:
    needed = KeyStore(loaded.state_dir).read() or not is_loopback(listen.host)
    return _KEY_TO_FILL_IN if needed else None


def _address_step(addresses: Reach) -> Instruction:
    places = {
        "On this box": addresses.this_box,
        "In a container": addresses.container,
        "On the network": addresses.network,
    }
    return Instruction("homeserve's address:", {place: url for place, url in places.items() if url})


def _notes(name: str, server: Connection, addresses: Reach) -> list[str]:
    notes = []
    if addresses.container is None:
        notes.append(
            "homeserve listens on loopback, so only apps on this box reach it, and containers only with the "
            "host's network. For others, set listen.host to 0.0.0.0, run this with --new-key, and restart "
            "the daemon. A container then sees it as host.docker.internal."
        )
    elif "host.docker.internal" in addresses.container:
        notes.append("For a container on Linux, give Docker --add-host=host.docker.internal:host-gateway.")
    if server.key == _KEY_TO_FILL_IN:
        notes.append(
            f"Replace {_KEY_TO_FILL_IN} with a key, or run `homeserve connect {name} --new-key` to make one "
            "and fill it in."
        )
    return notes


def _as_text(step: Instruction) -> str:
    width = max(map(len, step.settings), default=0)
    settings = [
        f"{name}={value}" if step.is_environment else f"{name:<{width}}  {value}"
        for name, value in step.settings.items()
    ]
    prose = textwrap.wrap(step.where, _WIDTH, break_on_hyphens=False, break_long_words=False)
    return "\n".join([*prose, *(f"  {line}" for line in settings)])
