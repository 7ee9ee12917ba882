"""`homeserve serve`: run the daemon in the foreground."""

from typing import Annotated

import typer

from homeserve.cli.options import SETTINGS_FLAGS, Flags, takes
from homeserve.daemon.logs import logging_to_stderr
from homeserve.service.notify import Notifier
from homeserve.values.errors import HomeserveError

app = typer.Typer()


@app.command()
@takes(*SETTINGS_FLAGS)
def serve(
    flags: Flags,
    # For tests, which need a worker that hangs, crashes or has no GPU.
    worker_module: Annotated[str, typer.Option(hidden=True)] = "homeserve.kinds.text.worker",
) -> None:
    """Run the daemon. Ctrl-C or SIGTERM lets open replies finish; SIGHUP reloads the settings and keys."""
    from homeserve.daemon.lifecycle import run_daemon  # too slow to import for `--help`

    notifier = Notifier()
    try:
        with logging_to_stderr():
            run_daemon(flags.load(), notifier, worker_module)
    except HomeserveError as error:
        notifier.failed(str(error))
        raise
