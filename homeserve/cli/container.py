"""`homeserve container`: the image's entry point and health check."""

import os
import sys

import typer

from homeserve.container.health import check_health

app = typer.Typer(help="What the container image runs.", no_args_is_help=True)


@app.command()
def start() -> None:
    """Write a config and a first key if the volume has none, then run the daemon."""
    from homeserve.container.first_start import prepare_volume  # the health check must stay quick

    for words in prepare_volume():
        print(words, file=sys.stderr, flush=True)
    os.execv(sys.executable, [sys.executable, "-P", "-m", "homeserve", "serve"])


@app.command()
def health() -> None:
    """Exit 0 if the daemon is serving or asleep, and 1 with the cause if it is not."""
    print(f"It is {check_health()}.")
