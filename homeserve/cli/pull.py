"""`homeserve pull`: fetch a model, add it to the config, and have a running daemon serve it."""

from typing import Annotated

import typer

from homeserve.cli.estimate import held_by_daemon
from homeserve.cli.options import Flags, takes
from homeserve.client import Endpoint
from homeserve.config import paths
from homeserve.config.load import LoadedConfig
from homeserve.config.settings import Settings
from homeserve.models.companions import missing_drafter_note
from homeserve.models.header import KIND_NAMES
from homeserve.models.progress import terminal_progress
from homeserve.service.state import find_service
from homeserve.serving.pulling import ollamas_models, pull_model
from homeserve.status import Reloaded
from homeserve.values.errors import HomeserveError, UsageError
from homeserve.values.text import counted, inert

app = typer.Typer()


@app.command()
@takes("config", "port")
def pull(
    flags: Flags,
    reference: Annotated[
        str, typer.Argument(metavar="MODEL", help="Anything that --model takes.", show_default=False)
    ] = "",
    name: Annotated[
        str | None, typer.Option("--as", metavar="NAME", help="What apps ask for. Else the model's own name.")
    ] = None,
    from_ollama: Annotated[
        bool, typer.Option("--from-ollama", help="Add every model in Ollama's store, under its name there.")
    ] = False,
) -> None:
    """Fetch a chat, embedding or reranking model and add it to `models`. It is checked to fit first."""
    if from_ollama and (reference or name):
        raise UsageError("--from-ollama adds all of Ollama's models, so it takes no MODEL and no --as.")
    if not (from_ollama or reference):
        raise UsageError(
            "Name a MODEL, or add all of Ollama's with --from-ollama. `homeserve models` lists some."
        )
    loaded = flags.load(missing_ok=True)
    if from_ollama:
        _pull_from_ollama(flags)
    else:
        print(*map(inert, _pull(loaded, reference, name)), sep="\n")


def _pull_from_ollama(flags: Flags) -> None:
    """Add the models one by one, so that one which cannot be served does not hold up the others."""
    names, left_out = ollamas_models(), []
    for name in names:
        try:
            lines = _pull(flags.load(quiet=True, missing_ok=True), name, None, may_be_default=True)
        except HomeserveError as error:
            lines = [f"Left out {name}.", *str(error).splitlines()]
            left_out.append(name)
        print(*map(inert, lines), sep="\n  ", flush=True)
    if left_out:
        raise HomeserveError(
            inert(f"Left out {len(left_out)} of {counted(len(names), 'model')}: {', '.join(left_out)}.")
        )


def _pull(
    loaded: LoadedConfig, reference: str, name: str | None, *, may_be_default: bool = False
) -> list[str]:
    """Add one model, have a running daemon serve it, and return what to tell the owner."""
    held = held_by_daemon(loaded)
    with terminal_progress() as progress:
        pulled = pull_model(loaded, reference, name, progress, held, may_be_default=may_be_default)
    lines = [f"The config already has it, as {pulled.name}."]
    if pulled.saved:
        lines = [f"Added {pulled.name}, {KIND_NAMES[pulled.kind]}, to {pulled.saved.path}."]
        if may_be_default and pulled.saved.settings.model == reference != loaded.settings.model:
            lines.append("It is the default model. `homeserve setup` chooses another, and tunes the limits.")
    if isinstance(tokens := pulled.changes.get("limits.context"), int):
        lines.append(f"It has a context of {tokens:,} tokens, as in Ollama.")
    if isinstance(slots := pulled.changes.get("limits.slots"), int):
        lines.append(f"It has {counted(slots, 'slot')}, since more would not fit.")
    if "gpu.experts_in_ram" in pulled.changes:
        lines.append("Its experts are kept in RAM, since the card cannot hold them.")
    lines += pulled.notes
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
    return list(dict.fromkeys(lines))
