"""What is being served, and whether it can be served just now."""

from rich.text import Text

from homeserve.status import DaemonStatus
from homeserve.tui.text import spread_apart
from homeserve.values.status import EngineState
from homeserve.values.text import counted, format_duration, inert

_STATE_ROLES: dict[EngineState, str] = {
    "ready": "good",
    "loading": "warn",
    "sleeping": "muted",
    "restarting": "bad",
    "draining": "warn",
}
STATE_TITLES: dict[EngineState, str] = {
    "ready": "Idle, and ready for requests",
    "loading": "Loading the model",
    "sleeping": "Asleep to save power. The next request wakes it",
    "restarting": "The engine is down and is being restarted",
    "draining": "Finishing its last requests before it stops",
}


def draw_headline(status: DaemonStatus, width: int) -> Text:
    static = " · static batching" if status.batching == "static" else ""
    restarts = f" · {counted(status.totals.restarts, 'restart')}" if status.totals.restarts else ""
    right = Text.assemble(
        (f"● {status.state}", _STATE_ROLES[status.state]),
        (
            f"  {counted(status.slots, 'slot')} × {status.context:,} · up {format_duration(status.uptime_s)}",
            "muted",
        ),
        (static + restarts, "warn"),
    )
    return spread_apart(Text.assemble(_brand(), (inert(status.model), "bold")), right, width)


def draw_headline_without_reading(address: str, unreachable: bool, width: int) -> Text:
    state = Text("○ unreachable", "bad") if unreachable else Text("○ connecting", "muted")
    return spread_apart(Text.assemble(_brand(), (inert(address), "muted")), state, width)


def warnings(status: DaemonStatus) -> list[str]:
    """List the problems for the warning banner: a model that is not up, or a history that fails."""
    problems = [
        status.detail if status.state in ("loading", "restarting") else "",
        *(f"{model.name}: {model.detail}" for model in status.models[1:] if model.failed),
        status.recent.history_problem,
    ]
    return [inert(" ".join(problem.split())) for problem in problems if problem]


def _brand() -> Text:
    return Text.assemble(("homeserve", "accent"), "  ")
