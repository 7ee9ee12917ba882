"""`homeserve estimate`: what fits, before anything is loaded or downloaded."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from homeserve.cli.options import Flags, JsonFlag, takes
from homeserve.config import paths
from homeserve.config.load import LoadedConfig
from homeserve.config.units import MIB, parse_bytes
from homeserve.models.header import MAX_LAYERS
from homeserve.sizing.as_json import as_json as estimate_json
from homeserve.sizing.estimate import Estimate
from homeserve.sizing.house_json import house_json
from homeserve.sizing.house_survey import size_house
from homeserve.sizing.shape import Shape, typed_shape
from homeserve.sizing.survey import survey
from homeserve.values.errors import HomeserveError, UsageError
from homeserve.values.geometry import Held
from homeserve.values.text import format_bytes, inert

if TYPE_CHECKING:
    from homeserve.status import DaemonStatus

app = typer.Typer()

_WIDEST_COLUMNS = 100


def _size(name: str, text: str, panel: str) -> Any:
    return typer.Option(name, metavar="SIZE", help=text, rich_help_panel=panel)


def _count(name: str, text: str) -> Any:
    return typer.Option(name, metavar="N", min=1, max=MAX_LAYERS, help=text, rich_help_panel="Without a file")


@app.command()
@takes("config", "model", "slots", "context", "pool", "kv_type", "threads", "batching")
def estimate(
    flags: Flags,
    model_argument: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="As --model. Else the config's.")
    ] = None,
    vram: Annotated[
        list[str] | None, _size("--vram", "Plan for a card of this size. Repeat it for several.", "Memory")
    ] = None,
    headroom: Annotated[str | None, _size("--headroom", "To leave free in each memory.", "Memory")] = None,
    layers: Annotated[int | None, _count("--layers", "The model's layers.")] = None,
    kv_heads: Annotated[int | None, _count("--kv-heads", "Its key-value heads.")] = None,
    head_dim: Annotated[int | None, _count("--head-dim", "The size of one head.")] = None,
    weights: Annotated[str | None, _size("--weights", "Its file's size, if known.", "Without a file")] = None,
    list_models: Annotated[bool, typer.Option("--list", help="List the models already on this box.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Say what fits in memory. Exits with 1 if these limits do not."""
    if list_models:
        _list_models(as_json)
        return
    if model_argument and flags.model and model_argument != flags.model:
        raise UsageError("Name the model once: as the argument, or with --model.")
    shape = _typed_shape(layers, kv_heads, head_dim, weights)
    if shape and (model_argument or flags.model):
        raise UsageError("Give a model, or --layers, --kv-heads and --head-dim, but not both.")
    vram_bytes = [_parse_size("--vram", size) for size in vram or ()]
    headroom_bytes = headroom and _parse_size("--headroom", headroom, least_bytes=0)
    loaded = flags.load({"model": model_argument, "memory.headroom_bytes": headroom_bytes})
    settings, held, house = loaded.settings, held_by_daemon(loaded), None
    if shape:
        result = Estimate(survey(settings, shape, vram_bytes=vram_bytes, released=held), settings)
    else:
        # A further model that is named as the one to estimate is not counted twice.
        others = {name: entry for name, entry in settings.models.items() if entry.model != settings.model}
        settings = settings.model_copy(update={"models": others}) if "model" in loaded.overrides else settings
        house = size_house(settings, vram_bytes=vram_bytes, released=held)
        result = house.estimate(house.default)
    if as_json:
        print(
            json.dumps(
                estimate_json(result) | (house_json(house) if house and settings.models else {}), indent=2
            )
        )
    else:
        from homeserve.sizing.house_views import whole_house
        from homeserve.sizing.views import whole_estimate
        from homeserve.tui.roles import terminal_console

        console = terminal_console()
        console.print(whole_estimate(result, min(console.width, _WIDEST_COLUMNS)))
        if house and settings.models:
            console.print(whole_house(house, min(console.width, _WIDEST_COLUMNS)))
    raise typer.Exit(0 if (house or result).fits else 1)


def _parse_size(flag: str, text: str, least_bytes: int = MIB) -> int:
    try:
        size_bytes = parse_bytes(text)
    except ValueError as error:
        raise UsageError(f"{flag} is {text!r}: {error}.") from None
    if not least_bytes <= size_bytes < 2**50:
        raise UsageError(f"{flag} is {text!r}: expected a size with its unit, such as 12GiB.")
    return size_bytes


def _typed_shape(
    layers: int | None, kv_heads: int | None, head_dim: int | None, weights: str | None
) -> Shape | None:
    if layers and kv_heads and head_dim:
        return typed_shape(layers, kv_heads, head_dim, _parse_size("--weights", weights) if weights else 0)
    if layers or kv_heads or head_dim or weights:
        given = {"--layers": layers, "--kv-heads": kv_heads, "--head-dim": head_dim}
        missing = " and ".join(flag for flag, value in given.items() if not value)
        raise UsageError(f"An estimate without a file also needs {missing}.")
    return None


def held_by_daemon(loaded: LoadedConfig) -> Held | None:
    """New limits would replace a running daemon's, so what it holds must not count against them."""
    status = daemon_status(loaded)
    return status.held() if status else None


def daemon_status(loaded: LoadedConfig) -> "DaemonStatus | None":
    if not any(loaded.socket_path.parent.glob(paths.SOCKET_PATTERN)):
        return None
    # Slow to import, and needed only beside a daemon.
    from homeserve.client import Endpoint
    from homeserve.status import parse_status

    try:
        return parse_status(Endpoint.local(loaded).get_json("/status", timeout_s=2))
    except HomeserveError:
        return None


def _list_models(as_json: bool) -> None:
    from homeserve.models.discover import find_models

    models = find_models()
    if as_json:
        print(
            json.dumps({"version": 1, "models": [asdict(model) for model in models]}, indent=2, default=str)
        )
        return
    for model in models:
        facts = f"{model.architecture}, {model.tensor_type}, {format_bytes(model.file_bytes)}, {model.source}"
        print(inert(f"{model.name}  ({facts})"), inert(f"  {model.path}"), sep="\n")
        if model.problem:
            print(inert(f"  {model.problem}"))
    if not models:
        print("No models found in the folders of Hugging Face, Ollama, LM Studio, llama.cpp or homeserve.")
