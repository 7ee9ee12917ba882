"""`homeserve reload`: have the running daemon apply its config again."""

import json

import typer

from homeserve.cli.options import SERVER_FLAGS, Flags, JsonFlag, takes
from homeserve.status import Reloaded
from homeserve.values.text import inert

app = typer.Typer()


@app.command()
@takes(*SERVER_FLAGS)
def reload(flags: Flags, as_json: JsonFlag = False) -> None:
    """Have the daemon read its config, keys and model files again.

    Open replies go on. If the new config cannot be used, nothing changes.
    """
    body = flags.endpoint().post_json("/reload")
    if as_json:
        print(json.dumps(body, indent=2))
        return
    done = Reloaded.model_validate(body)
    postponed = [f"These take effect at the next restart: {', '.join(done.postponed)}."] * bool(
        done.postponed
    )
    print(*map(inert, (done.describe(), *done.notes, *postponed)), sep="\n")
