"""The top of the dashboard: the headline with the daemon's state, its warnings, and the table of models."""

from collections.abc import Sequence

from rich.text import Text

from homeserve.status import ModelStatus
from homeserve.tui.text import Column, heading_row, row
from homeserve.values.text import format_bytes, inert

_KINDS = {"chat": "chats", "embedding": "embeds", "reranking": "reranks"}
STATES = {
    "ready": ("loaded", "good"),
    "loading": ("loading", "warn"),
    "sleeping": ("unloaded", "muted"),
    "restarting": ("down", "bad"),
    "draining": ("stopping", "warn"),
}


def draw_models(models: Sequence[ModelStatus], width: int, height: int) -> list[Text]:
    """Draw the table of models. If not all fit, prefer the busy ones, and then the loaded."""
    name = min(max(len(model.name) for model in models) + 1, max(width - 58, 12))
    columns = [
        Column("MODEL", max(name, 6)),
        Column("KIND", 7),
        Column("STATE", 8),
        Column("RUNNING", 7, "right"),
        Column("WAITING", 7, "right"),
        Column("CONTEXT", 7, "right"),
        Column("MEMORY", 9, "right"),
        Column(" ON", max(0, width - 52 - max(name, 6))),
    ]
    if len(models) < height:
        return [heading_row(columns), *(_draw_model(model, columns) for model in models)]
    by_interest = sorted(models, key=lambda m: (not m.running + m.waiting + m.paused, m.state != "ready"))
    shown = by_interest[: max(height - 2, 1)]
    more = Text(f"{len(models) - len(shown)} more: `homeserve models` lists them", "muted")
    return [heading_row(columns), *(_draw_model(model, columns) for model in models if model in shown), more]


def _draw_model(model: ModelStatus, columns: list[Column]) -> Text:
    waiting = model.waiting + model.paused
    return row(
        columns,
        Text(inert(model.name), "bold" if model.default else ""),
        Text(_KINDS.get(model.kind, ""), "muted"),
        Text("failed", "bad") if model.failed else Text(*STATES[model.state]),
        f"{model.running:,}" if model.running else "",
        Text(f"{waiting:,}" if waiting else "", "warn"),
        f"{model.context:,}",
        Text(format_bytes(model.estimated_bytes), "" if model.worker_pid else "muted"),
        Text(f" {inert(model.place)}", "muted"),
    )
