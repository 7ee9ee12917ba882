"""`homeserve key`: add, list and revoke API keys."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table

from homeserve.access import Key, KeyStore, Rights
from homeserve.cli.options import Flags, JsonFlag, takes
from homeserve.client import Endpoint
from homeserve.config import paths
from homeserve.config.load import LoadedConfig
from homeserve.config.settings import Settings
from homeserve.history.store import HistoryError, read_use
from homeserve.history.summary import OwnerUse
from homeserve.values.errors import ConfigError, HomeserveError, UsageError
from homeserve.values.jobs import PERSON_SEPARATOR, RequestClass
from homeserve.values.text import format_moment

app = typer.Typer(help="Add, list and revoke keys. A running daemon follows at once.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME", help="Who or what uses it, such as kitchen or laptop.")]
FIRST_KEY = "This is the first key: from now on every app needs one, on this box too."
_CLASS_NAMES = "voice, chat, code, document or background"


@app.command()
@takes("config")
def add(
    flags: Flags,
    name: Name,
    default_class: Annotated[
        RequestClass | None,
        typer.Option("--class", metavar="CLASS", help=f"For requests that name none: {_CLASS_NAMES}."),
    ] = None,
    highest_class: Annotated[
        RequestClass | None, typer.Option(metavar="CLASS", help="The most urgent class it may use.")
    ] = None,
    weight: Annotated[
        float, typer.Option(metavar="N", help="Its share beside others in the same class.")
    ] = 1.0,
    max_concurrent: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Requests it may have open at once.")
    ] = None,
    admin: Annotated[bool, typer.Option("--admin", help="May read status and metrics, and cancel.")] = False,
    monitor: Annotated[bool, typer.Option("--monitor", help="May read status and metrics.")] = False,
    front_end: Annotated[
        bool, typer.Option("--front-end", help="Serves several people, and may say who is asking.")
    ] = False,
    truncate: Annotated[
        bool, typer.Option("--truncate", help="A chat that is too long loses its oldest turns, and goes on.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Make a key and print it. It cannot be shown again."""
    loaded = flags.load()
    if not 0.01 <= weight <= 100:
        raise UsageError(f"--weight is {weight:g}: expected a number from 0.01 to 100.")
    classes = loaded.settings.classes
    if default_class and highest_class and classes[default_class].priority < classes[highest_class].priority:
        raise UsageError(f"--class {default_class} is above --highest-class {highest_class}. Change one.")
    rights = Rights(
        default_class=default_class,
        highest_class=highest_class,
        weight=weight,
        max_concurrent=max_concurrent,
        admin=admin,
        monitor=monitor,
        front_end=front_end,
        truncate=truncate,
    )
    secret = add_key(loaded.state_dir, name, rights)
    print(json.dumps({"name": name, "key": secret, **rights.model_dump()}) if as_json else secret)


def add_key(state_dir: Path, name: str, rights: Rights) -> str:
    """Add a key and return its secret. Messages go to standard error, so a script can capture the key."""
    store = KeyStore(state_dir)
    is_first = not store.read()
    secret = store.add(name, rights)
    if is_first:
        _say(FIRST_KEY)
    _say(f"Added the key {name}. Copy it now; only its hash is kept.")
    return secret


@app.command("list")
@takes("config")
def list_keys(
    flags: Flags,
    revoked: Annotated[bool, typer.Option("--all", help="Show revoked keys too.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Show each key's rights, and its use over the history that is kept."""
    state_dir = flags.load().state_dir
    keys = [key for key in KeyStore(state_dir).read() if revoked or key.revoked_at is None]
    try:
        uses = read_use(state_dir)
    except HistoryError as error:
        _say(f"Use is not shown. {error}")
        uses = []
    rows = [_row(key, uses) for key in keys]
    if as_json:
        print(json.dumps({"keys": [row.model_dump() for row in rows]}, indent=2))
    elif rows:
        Console().print(_table(rows))
    else:
        print("There are no active keys. Make one with `homeserve key add NAME`.")


@app.command()
@takes("config")
def revoke(flags: Flags, name: Name) -> None:
    """Refuse a key from now on, and end its open requests."""
    try:
        loaded = flags.load()
    except ConfigError as error:  # a mistake in the config must not keep a leaked key alive
        _say(f"Going on in spite of the config: {error}")
        loaded = LoadedConfig(Settings(), None, paths.state_dir(paths.config_path(flags.config)))
    owners = _owners_of_open_requests(Endpoint.local(loaded))  # before the daemon ends them
    key = KeyStore(loaded.state_dir).revoke(name)
    ended = sum(owner.partition(PERSON_SEPARATOR)[0] == key.name for owner in owners)
    print(f"Revoked {key.name}." + (f" Open requests ended: {ended}." if ended else ""))


class _Row(Rights):
    name: str
    created_at: float
    revoked_at: float | None
    requests: int
    rejected: int
    prompt_tokens: int
    output_tokens: int
    last_used_at: float | None


def _row(key: Key, uses: list[OwnerUse]) -> _Row:
    own = [use for use in uses if use.owner.partition(PERSON_SEPARATOR)[0] == key.owner_id]
    return _Row(
        **key.rights.model_dump(),
        name=key.name,
        created_at=key.created_at,
        revoked_at=key.revoked_at,
        requests=sum(use.requests for use in own),
        rejected=sum(use.rejected for use in own),
        prompt_tokens=sum(use.prompt_tokens for use in own),
        output_tokens=sum(use.output_tokens for use in own),
        last_used_at=max((use.last_seen_at for use in own), default=None),
    )


def _table(rows: list[_Row]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("name", overflow="fold")
    table.add_column("rights")
    for heading in ("requests", "tokens", "last used"):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        used = format_moment(row.last_used_at) if row.last_used_at else "never"
        tokens = row.prompt_tokens + row.output_tokens
        table.add_row(row.name, _rights_in_words(row), f"{row.requests:,}", f"{tokens:,}", used)
    return table


def _rights_in_words(row: _Row) -> str:
    if row.revoked_at:
        return f"revoked {format_moment(row.revoked_at).split()[0]}"
    words = (
        row.admin and "admin",
        row.monitor and "monitor",
        row.front_end and "front end",
        row.truncate and "trims long chats",
        row.default_class and f"{row.default_class} by default",
        row.highest_class and f"up to {row.highest_class}",
        row.weight != 1 and f"weight {row.weight:g}",
        row.max_concurrent and f"{row.max_concurrent} at once",
    )
    return ", ".join(word for word in words if isinstance(word, str)) or "any class"


def _owners_of_open_requests(endpoint: Endpoint) -> list[str]:
    try:
        return [request["owner"] for request in endpoint.get_json("/status", timeout_s=1)["requests"]]
    except HomeserveError:
        return []  # nothing about the daemon may keep a key from being revoked


def _say(text: str) -> None:
    print(text, file=sys.stderr)
