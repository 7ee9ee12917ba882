"""`homeserve top`: the dashboard."""

import sys
from typing import Annotated

import typer

from homeserve.cli.options import SERVER_FLAGS, Flags, decimal, takes
from homeserve.tui.roles import Shade
from homeserve.tui.top.app import TopApp
from homeserve.values.errors import UsageError

app = typer.Typer()


@app.command()
@takes(*SERVER_FLAGS)
def top(
    flags: Flags,
    interval_s: Annotated[
        float,
        typer.Option("--interval", metavar="SECONDS", parser=decimal, help="The time between readings."),
    ] = 1.0,
    shade: Annotated[Shade, typer.Option("--theme", help="Ctrl+T switches it while running.")] = "dark",
) -> None:
    """Watch the daemon live: slots, queue, memory, speed and people."""
    if not 0.1 <= interval_s <= 3600:
        raise UsageError(f"--interval is {interval_s:g}: expected 0.1 to 3600 seconds.")
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise UsageError(
            "The dashboard needs a terminal. Use `ssh -t`, or `homeserve status` for one reading."
        )
    dashboard = TopApp(flags.endpoint(), interval_s, shade)
    dashboard.run(mouse=False)  # so that the terminal's own selecting and copying still work
    raise typer.Exit(dashboard.return_code or 0)
