"""The dashboard's hardware panel: gauges for the KV pool, the GPUs, the CPU and RAM."""

from collections.abc import Sequence

from rich.text import Text

from homeserve.config.units import GIB
from homeserve.hardware import Card, Machine
from homeserve.status import DaemonStatus
from homeserve.tui.text import count, fit, meter
from homeserve.values.text import MISSING, format_bytes, inert

_LABEL_WIDTH = 5
_FIGURE_WIDTH = 16


def draw_box(status: DaemonStatus, width: int, height: int) -> list[Text]:
    """Draw the gauges, then the host cache and the devices' names if there is room for them."""
    hardware, pool = status.hardware, status.pool
    parts = [(pool.active_tokens, "accent"), (pool.cached_tokens, "cached")]
    key = Text.assemble(
        " " * _LABEL_WIDTH,
        (f"{count(pool.active_tokens)} active", "accent"),
        (f"  {count(pool.cached_tokens)} cached", "muted"),
    )
    no_card = Text.assemble(("GPU  ", "muted"), _why_no_card(status))
    needed = [
        _gauge("KV", parts, status.pool_tokens, f"{count(pool.free_tokens)} tok free", width),
        key,
        *([line for card in hardware.cards for line in _draw_card(card, width)] or [no_card]),
        _load_gauge("CPU", hardware.cpu.load_percent, "", width),
        _memory_gauge("RAM", hardware.ram.used_bytes, hardware.ram.total_bytes, width),
    ]
    saved = f"saved chats: {format_bytes(pool.host_bytes)} of {format_bytes(pool.host_limit_bytes)}"
    names = [*(card.name for card in hardware.cards), hardware.cpu.name]
    optional = [Text(" " * _LABEL_WIDTH + saved, "muted")] if pool.host_limit_bytes else []
    if height > len(needed) + len(optional) + 1:
        optional += [Text(), *(Text(inert(name), "muted") for name in names if name)]
    return [fit(line, width) for line in [*needed, *optional]]


def box_height(status: DaemonStatus) -> int:
    """Return the number of lines that the gauges need."""
    return 4 + max(1, 2 * len(status.hardware.cards))


def _why_no_card(status: DaemonStatus) -> Text:
    on_card = any(allocation.device != "CPU" for allocation in status.allocations)
    if on_card or status.hardware == Machine():
        return Text("no readings", "warn")
    return Text("none found: running on the CPU" if status.allocations else "none found")


def _draw_card(card: Card, width: int) -> list[Text]:
    if card.problem:
        return [
            Text.assemble(("GPU  ", "muted"), ("its driver does not answer", "bad")),
            Text(" " * _LABEL_WIDTH + "`homeserve doctor` says why", "muted"),
        ]
    readings = ((card.temperature_c, "°C"), (card.power_w, " W"))
    sensors = "".join(f" {MISSING}" if value is None else f" {value:.0f}{unit}" for value, unit in readings)
    return [
        _memory_gauge("VRAM", card.used_bytes, card.total_bytes, width),
        _load_gauge("GPU", card.load_percent, sensors, width),
    ]


def _load_gauge(label: str, percent: float | None, more: str, width: int) -> Text:
    figure = MISSING if percent is None else f"{percent:.0f}%"
    return _gauge(label, [(percent or 0, "accent")], 100, figure + more, width)


def _memory_gauge(label: str, used_bytes: int | None, total_bytes: int | None, width: int) -> Text:
    if used_bytes is None or not total_bytes:
        return _gauge(label, [], 0, MISSING, width)
    share = used_bytes / total_bytes
    role = "bad" if share > 0.97 else "warn" if share > 0.9 else "accent"
    figure = f"{used_bytes / GIB:.1f}/{total_bytes / GIB:.1f} GiB"
    return _gauge(label, [(used_bytes, role)], total_bytes, figure, width)


def _gauge(label: str, parts: Sequence[tuple[float, str]], total: float, figure: str, width: int) -> Text:
    bar = meter(parts, total, width - _LABEL_WIDTH - _FIGURE_WIDTH)
    return Text.assemble((label.ljust(_LABEL_WIDTH), "muted"), bar, fit(figure, _FIGURE_WIDTH, "right"))
