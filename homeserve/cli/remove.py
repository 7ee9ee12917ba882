"""`homeserve remove`: take a model out of the config, and have a running daemon stop serving it."""

from typing import Annotated

import typer

from homeserve.cli.estimate import daemon_status
from homeserve.cli.options import Flags, takes
from homeserve.client import Endpoint
from homeserve.serving.removing import remove_model
from homeserve.values.text import inert

app = typer.Typer()


@app.command()
@takes("config", "port")
def remove(
    flags: Flags, name: Annotated[str, typer.Argument(metavar="NAME", help="As `homeserve models` lists it.")]
) -> None:
    """Take a model out of `models`. Its open replies finish, and its file stays on the disk."""
    loaded = flags.load()
    entry, saved = remove_model(loaded, name)
    removed = loaded.settings.models[entry]
    lines = [f"Removed {entry} from {saved.path}. The model itself stays on the disk: {removed.model}"]
    if removed.aliases:
        lines.append(f"Its aliases went with it: {', '.join(removed.aliases)}.")
    if daemon_status(loaded):
        with saved.undone_on_failure():
            Endpoint.local(loaded).post_json("/reload")
        lines.append("The daemon has taken up the change.")
    print(*map(inert, lines), sep="\n")
