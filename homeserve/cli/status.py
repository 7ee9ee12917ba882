"""`homeserve status`: print one reading of what the dashboard shows."""

import json

import typer

from homeserve.cli.options import SERVER_FLAGS, Flags, JsonFlag, takes
from homeserve.status import parse_status
from homeserve.tui.roles import terminal_console
from homeserve.tui.top.status_lines import draw_report

app = typer.Typer()


@app.command()
@takes(*SERVER_FLAGS)
def status(flags: Flags, as_json: JsonFlag = False) -> None:
    """Print one reading of the daemon. Exits 1 if it cannot be reached."""
    body = flags.endpoint().get_json("/status")
    reading = parse_status(body)
    if as_json:
        print(json.dumps(body, indent=2))
        return
    console = terminal_console()
    for line in draw_report(reading, min(console.width, 100)):
        line.rstrip()
        console.print(line)
