"""`homeserve unload`: have the running daemon free a model's memory."""

import json
from typing import Annotated

import typer

from homeserve.cli.options import SERVER_FLAGS, Flags, JsonFlag, takes
from homeserve.values.text import inert

app = typer.Typer()


@app.command()
@takes(*SERVER_FLAGS)
def unload(
    flags: Flags,
    name: Annotated[str, typer.Argument(metavar="[NAME]", help="Else every model.", show_default=False)] = "",
    as_json: JsonFlag = False,
) -> None:
    """Free a model's memory. The next request for it loads it again, and no reply is cut short."""
    body = flags.endpoint().post_json("/unload", {"model": name})
    if as_json:
        print(json.dumps(body, indent=2))
        return
    if body["unloaded"]:
        print(inert(f"Unloaded {', '.join(body['unloaded'])}."))
    for busy in body["busy"]:
        print(inert(f"{busy} is busy, and will be unloaded when its requests end."))
