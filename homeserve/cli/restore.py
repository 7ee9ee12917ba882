"""`homeserve restore FILE`: bring back what a backup holds."""

import sys
from typing import Annotated

import typer

from homeserve.backup import parts
from homeserve.backup.archive import MOST_BYTES, unpack
from homeserve.cli.options import Flags, takes
from homeserve.config import paths
from homeserve.values.errors import HomeserveError, UsageError
from homeserve.values.text import format_moment, inert

app = typer.Typer()


@app.command()
@takes("config")
def restore(
    flags: Flags,
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="From `homeserve backup`, or - for standard input.")
    ],
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask first.")] = False,
) -> None:
    """Bring back a backup's config, keys and history. A key that this box has revoked stays revoked."""
    source = "standard input" if file == "-" else file
    backup = unpack(_read(file), source)
    config = paths.config_path(flags.config)  # it is not loaded, since it may be missing or broken
    steps = parts.plan_restore(backup, config, source)
    print(f"The backup is from {format_moment(backup.made_at)}. Restoring it here will:")
    changes = [change for step in steps for change in step.changes] or ["Change nothing."]
    print(*(f"  {inert(change)}" for change in changes), sep="\n", flush=True)
    if not yes:
        _confirm()
    parts.restore(steps)
    print("Restored. If the daemon is running, run `homeserve reload`. `homeserve doctor` checks the models.")


def _read(file: str) -> bytes:
    try:
        with sys.stdin.buffer if file == "-" else paths.absolute(file).open("rb") as opened:
            start = opened.read(2)
            return start + opened.read(MOST_BYTES) if start == b"PK" else start  # not all of some model
    except OSError as error:
        raise parts.file_error("read", file, error) from None


def _confirm() -> None:
    if sys.stdin.closed or not sys.stdin.isatty():
        raise UsageError("Nothing was restored, since there is no terminal to ask on. Add --yes.")
    print("Go ahead? [y/N] ", end="", flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise HomeserveError("Nothing was restored.")
