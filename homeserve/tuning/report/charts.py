"""Small SVG charts. They take their colours from the report's style sheet, so they follow light and dark."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from markupsafe import Markup

from homeserve.loadgen.sample import Sample

_WIDTH, _HEIGHT = 440, 230
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 16, 12, 40
_TIMELINE_WIDTH = 920
_TIMELINE_ROWS_HEIGHT = 320


@dataclass(frozen=True, slots=True)
class Series:
    name: str
    values: Sequence[float | None]
    """One value for each level."""
    style: str


@dataclass(frozen=True, slots=True)
class SvgChart:
    title: str
    series: Sequence[Series]
    svg: Markup


def _ticks(most: float) -> list[float]:
    """Return round tick values for an axis, from 0 to `most` or just beyond."""
    most = most or 1
    power = 10.0 ** math.floor(math.log10(most / 4))
    step = next(power * factor for factor in (1, 2, 2.5, 5, 10) if power * factor * 5 >= most)
    return [step * number for number in range(math.ceil(most / step - 1e-9) + 1)]


def _label(x: float, y: float, text: str, anchor: str = "middle") -> Markup:
    return Markup('<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>').format(x, y, anchor, text)


def _rule(x1: float, y1: float, x2: float, y2: float) -> Markup:
    return Markup('<path class="grid" d="M{:.1f} {:.1f}L{:.1f} {:.1f}"/>').format(x1, y1, x2, y2)


def _svg(title: str, width: float, height: float, parts: Sequence[Markup]) -> Markup:
    frame = Markup('<svg viewBox="0 0 {} {:.0f}" role="img" aria-label="{}">{}</svg>')
    return frame.format(width, height, title, Markup().join(parts))


def line_chart(title: str, levels: Sequence[int], series: Sequence[Series]) -> SvgChart | None:
    """Draw the series against the levels, or return None if none has a value."""
    series = [each for each in series if any(value is not None for value in each.values)]
    if not series:
        return None
    ticks = _ticks(max(value or 0 for each in series for value in each.values))
    floor = _HEIGHT - _BOTTOM
    xs = [_LEFT + (_WIDTH - _LEFT - _RIGHT) * (number + 0.5) / len(levels) for number in range(len(levels))]

    def y(value: float) -> float:
        return floor - (floor - _TOP) * value / ticks[-1]

    parts = [_label((_LEFT + _WIDTH - _RIGHT) / 2, _HEIGHT - 4, "level")]
    for tick in ticks:
        parts += [
            _rule(_LEFT, y(tick), _WIDTH - _RIGHT, y(tick)),
            _label(_LEFT - 8, y(tick) + 4, f"{tick:,g}", "end"),
        ]
    parts += [_label(x, floor + 18, str(level)) for x, level in zip(xs, levels, strict=True)]
    dot = Markup('<circle cx="{:.1f}" cy="{:.1f}" r="3.5"><title>{}: {:,.2f}</title></circle>')
    for each in series:
        points = [(x, value) for x, value in zip(xs, each.values, strict=True) if value is not None]
        line = " ".join(f"{x:.1f},{y(value):.1f}" for x, value in points)
        dots = Markup().join(dot.format(x, y(value), each.name, value) for x, value in points)
        parts.append(
            Markup('<g class="series {}"><polyline points="{}"/>{}</g>').format(each.style, line, dots)
        )
    return SvgChart(title, series, _svg(title, _WIDTH, _HEIGHT, parts))


def _bars(sample: Sample, x: Callable[[float], float], top: float, height: float) -> Markup:
    bar = Markup('<rect class="{}" x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}"/>')
    sent, ended = x(sample.sent_s), x(sample.sent_s + sample.completion_s)
    first = ended if sample.ttft_s is None else x(sample.sent_s + sample.ttft_s)
    waiting = bar.format("waiting", sent, top, first - sent, height)
    writing = bar.format("", first, top, max(1.0, ended - first), height)
    style = sample.request_class if sample.completed else "bad"
    tip = f"{sample.name}: {sample.outcome} after {sample.completion_s:.2f} s"
    return Markup('<g class="series {}"><title>{}</title>{}{}</g>').format(style, tip, waiting, writing)


def timeline(samples: Sequence[Sample]) -> Markup:
    """Draw a bar for each request: pale until its first token, solid while its reply is written."""
    ticks = _ticks(max(sample.sent_s + sample.completion_s for sample in samples))
    row = min(12.0, _TIMELINE_ROWS_HEIGHT / len(samples))
    floor = row * len(samples) + 4

    def x(moment_s: float) -> float:
        return 20 + (_TIMELINE_WIDTH - 44) * moment_s / ticks[-1]

    parts = []
    for tick in ticks:
        parts += [_rule(x(tick), 0, x(tick), floor), _label(x(tick), floor + 16, f"{tick:g} s")]
    parts += [_bars(sample, x, number * row, row * 0.75) for number, sample in enumerate(samples)]
    return _svg("When each request waited and was answered", _TIMELINE_WIDTH, floor + 22, parts)
