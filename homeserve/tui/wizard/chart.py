"""One figure against concurrency, for continuous batching and its static baseline."""

from collections.abc import Callable

from textual.color import Color
from textual_plotext import PlotextPlot

from homeserve.loadgen.metrics import Measurement
from homeserve.tui.roles import COLOURS
from homeserve.tuning.options import LEVELS
from homeserve.tuning.result import ReplayResult


class Chart(PlotextPlot):
    """A plot of one figure against concurrency, for continuous and for static batching."""

    def __init__(self, title: str, figure: Callable[[Measurement], float | None]) -> None:
        super().__init__(classes="panel")
        self.border_title = title
        self.border_subtitle = "[$role-accent]●[/] continuous [$role-voice]○[/] static"
        self._figure = figure
        self._result: ReplayResult | None = None

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self.show(self._result))

    def show(self, result: ReplayResult | None) -> None:
        self._result = result
        slots = [fit.slots for fit in result.fits] if result else list(LEVELS)
        levels = result.levels if result else []
        plot = self.plt
        plot.clear_data()
        plot.frame(False)
        highest = 0.0
        for role, mark, plays in (
            ("voice", "○", [level.static for level in levels]),
            ("accent", "●", levels),
        ):
            points = {
                slots.index(play.concurrency): y for play in plays if play and (y := self._figure(play))
            }
            if points:
                looks = COLOURS[role]
                colour = Color.parse(looks.dark if self.app.current_theme.dark else looks.light).rgb
                plot.plot(list(points), list(points.values()), marker="braille", color=colour)
                plot.scatter(list(points), list(points.values()), marker=mark, color=colour)
                highest = max(highest, *points.values())
        top = highest or 1.0
        plot.xlim(-0.1, len(slots) - 0.9)
        plot.xticks(list(range(len(slots))), [str(each) for each in slots])
        plot.ylim(0, top)
        ticks = [0, top / 2, top]
        plot.yticks(ticks, [f"{tick:,.0f} " if top >= 20 else f"{tick:.2g} " for tick in ticks])
        self.refresh()
