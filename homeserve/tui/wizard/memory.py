"""Step 4: four dials, and what they cost in memory."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import ClassVar, Literal, TypeVar

from rich.console import RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from homeserve.config.units import MIB
from homeserve.sizing import views
from homeserve.sizing.estimate import Estimate
from homeserve.sizing.search import GRID_SLOTS, GridRow, grid
from homeserve.tui.wizard.step import TALL_LINES, Page, WizardStep, marked, plain
from homeserve.tui.wizard.widgets import Item, Menu, Prose
from homeserve.values.geometry import KvType
from homeserve.values.text import format_bytes, format_tokens

Dial = Literal["Slots", "Context", "Cache type", "Headroom"]
Notch = TypeVar("Notch")

_CONTEXTS = sorted(tokens for power in range(9, 21) for tokens in (2**power, 3 * 2 ** (power - 1)))
_HEADROOMS = [size * MIB for size in (0, 256, 512, 1024, 1536, 2048, 3072, 4096, 8192)]
_CACHE_TYPES: dict[KvType, str] = {
    "q4_0": "a quarter of the memory; answers get worse",
    "q8_0": "half the memory; answers differ slightly",
    "f16": "full precision",
}
_WORDS_A_TOKEN = 0.75
_THREE_KEY_COLUMNS = 78


class MemoryStep(WizardStep):
    NAME = "Memory"
    INTRO = (
        "The model keeps notes on each token (word piece) of every open conversation: the KV cache. More "
        "people or longer conversations need more of it."
    )
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("right,l", "turn(1)", "Change", key_display="←→"),
        Binding("left,h", "turn(-1)", show=False),
        Binding("f", "fit", "Fit"),
    ]

    def body(self) -> ComposeResult:
        self._menu: Menu[Dial] = Menu()
        yield self._menu
        with Page():
            yield Prose(id="sums")

    def on_mount(self) -> None:
        self._show()

    def on_resize(self) -> None:
        self._show()

    def allows(self, action: str) -> bool:
        return action != "fit" or not self._estimate.fits

    def action_next(self) -> None:
        if self._estimate.fits:
            super().action_next()
        else:
            self.say("These limits do not fit. Turn a dial down, or press f to make them fit.", "bad")

    def action_fit(self) -> None:
        with self.refusing():
            price = self.setup.make_it_fit()
            self._show()
            self.say(price, "warn")

    def action_turn(self, by: int) -> None:
        setup = self.setup
        slots, tokens, memory, shape = (
            setup.slots,
            setup.context_tokens,
            setup.settings.memory,
            setup.box.planner.shape,
        )
        with self.refusing():
            match self._menu.value:
                case "Slots":
                    setup.set_limits(_turned(sorted({*GRID_SLOTS, slots}), slots, by), tokens)
                case "Context":
                    most = shape.trained_tokens or _CONTEXTS[-1]
                    notches = sorted({tokens, most, *(each for each in _CONTEXTS if each < most)})
                    setup.set_limits(slots, _turned(notches, tokens, by))
                case "Cache type":
                    types = [
                        kind
                        for kind in dict.fromkeys([*_CACHE_TYPES, memory.kv_type])
                        if shape.cache.supports(kind)
                    ]
                    setup.change({"memory.kv_type": _turned(types, memory.kv_type, by)})
                case "Headroom":
                    sizes = sorted({*_HEADROOMS, memory.headroom_bytes})
                    setup.change({"memory.headroom_bytes": _turned(sizes, memory.headroom_bytes, by)})
            self._show()

    def _show(self) -> None:
        estimate = self._estimate = self.setup.estimate()
        geometry = estimate.geometry
        words = float(f"{geometry.context_tokens * _WORDS_A_TOKEN:.2g}")
        dials: dict[Dial, tuple[str, str]] = {
            "Slots": (str(geometry.slots), "answered at once; others wait their turn"),
            "Context": (
                format_tokens(geometry.context_tokens),
                f"tokens in a conversation: about {words:,.0f} words",
            ),
            "Cache type": (geometry.kv_type, _CACHE_TYPES.get(geometry.kv_type, "")),
            "Headroom": (
                format_bytes(estimate.settings.memory.headroom_bytes),
                "left free for everything else",
            ),
        }
        self._menu.fill([Item(dial, partial(_dial, dial, *shown)) for dial, shown in dials.items()])
        rows = grid(estimate.planner, estimate.settings, sorted({*GRID_SLOTS, geometry.slots}))
        roomy = self.app.size.height >= TALL_LINES
        self.query_one("#sums", Prose).draw(partial(_sums, estimate, rows, roomy))
        self.query_one("#message", Prose).show(views.verdict_line(estimate))
        self.refresh_bindings()


def _turned(notches: Sequence[Notch], now: Notch, by: int) -> Notch:
    return notches[max(0, min(len(notches) - 1, notches.index(now) + by))]


def _dial(name: str, value: str, meaning: str, width: int) -> Text:
    return Text.assemble(
        f"{name:<11}", ("‹", "accent"), (f"{value:^9}", "bold"), ("›", "accent"), (f"  {meaning}", "muted")
    )


def _sums(estimate: Estimate, rows: Sequence[GridRow], roomy: bool, width: int) -> Iterator[RenderableType]:
    """In a small window the sum, the bar and the grid come first, and the rest is a page down."""
    geometry, plan = estimate.geometry, estimate.plan
    the_sum, *details = views.cache_lines(estimate)
    table = views.grid_table(rows, (geometry.slots, geometry.context_tokens))
    others = [budget for budget in plan.budgets if budget is not plan.main]
    if roomy:
        yield from (Text("The KV cache", "bold"), the_sum, *details)
        for budget in (plan.main, *others):
            yield from (Text(), *views.budget_lines(budget, width))
        yield Text.assemble("\n", ("Slots × context", "bold"), ("  GiB needed", "muted"))
        yield table
    else:
        table.columns[0].header = "slots, GiB"
        *corrections, worst, typical = details
        _, _, *key = views.budget_lines(plan.main, _THREE_KEY_COLUMNS)
        yield from (the_sum, *(corrections or [Text()]), views.memory_bar(plan.main, width), *key, Text())
        yield table
        yield from (Text(), worst, typical)
        for budget in others:
            yield from (Text(), *views.budget_lines(budget, width))
    yield from (marked(note, "warn") for note in estimate.notes)
    if estimate.advice:
        yield from (Text(), plain("Any one of these makes it fit:"), *views.advice_lines(estimate))
