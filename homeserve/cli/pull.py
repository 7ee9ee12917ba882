"""`homeserve pull`: fetch a model, add it to the config, and have a running daemon serve it."""

from typing import Annotated

import typer

from homeserve.cli.estimate import held_by_daemon
from homeserve.cli.options import Flags, takes
from homeserve.client import Endpoint
from homeserve.config import paths
from homeserve.config.settings import Settings
from homeserve.models.companions import missing_drafter_note
from homeserve.models.header import KIND_NAMES
from homeserve.models.progress import terminal_progress
from homeserve.service.state import find_service
from homeserve.serving.pulling import pull_model
from homeserve.status import Reloaded
from homeserve.values.text import counted, inert

app = typer.Typer()


@app.command()
@takes("config", "port")
def pull(
    flags: Flags,
    reference: Annotated[str, typer.Argument(metavar="MODEL", help="Anything that --model takes.")],
    name: Annotated[
        str | None, typer.Option("--as", metavar="NAME", help="What apps ask for. Else the model's own name.")
    ] = None,
) -> None:
    """Fetch a chat, embedding or reranking model and add it to `models`. It is checked to fit first."""
    loaded = flags.load(missing_ok=True)
    held = held_by_daemon(loaded)
    with terminal_progress() as progress:
        pulled = pull_model(loaded, reference, name, progress, held)
    lines = [f"The config already has it, as {pulled.name}."]
    if pulled.saved:
        lines = [f"Added {pulled.name}, {KIND_NAMES[pulled.kind]}, to {pulled.saved.path}."]
    if isinstance(slots := pulled.changes.get("limits.slots"), int):
        lines.append(f"It has {counted(slots, 'slot')}, since more would not fit.")
    if "gpu.experts_in_ram" in pulled.changes:
        lines.append("Its experts are kept in RAM, since the card cannot hold them.")
    if pulled.saved and (note := missing_drafter_note(pulled.name, Settings(model=reference))):
        lines.append(note)
    service = find_service() if loaded.path and paths.is_system_config(loaded.path) else None
    if service and paths.is_model_path(reference) and service.hides(paths.absolute(reference)):
        lines.append("The service cannot see that file until you run `sudo homeserve service install` again.")
    elif held is None:
        lines.append("No daemon answered here. It is served from the next start, or `homeserve reload`.")
    else:
        with pulled.undone_on_failure():
            lines += Reloaded.model_validate(Endpoint.local(loaded).post_json("/reload")).notes
        lines.append(f"Apps can now ask for {pulled.name}.")
    print(*map(inert, lines), sep="\n")
