"""Render a replay's result as one self-contained HTML page."""

from collections.abc import Callable
from importlib.resources import files

import jinja2

from homeserve.loadgen.metrics import Measurement, SampledSpread
from homeserve.tuning.report import tables
from homeserve.tuning.report.charts import Series, SvgChart, line_chart, timeline
from homeserve.tuning.result import ReplayResult
from homeserve.values.text import MISSING, format_bytes, format_duration


def _p95(spread: SampledSpread | None) -> float | None:
    return spread.p95 if spread else None


def _charts(result: ReplayResult) -> list[SvgChart]:
    levels = result.levels

    def against_static(figure: Callable[[Measurement], float | None]) -> list[Series]:
        return [
            Series(
                "this server" if result.url else "continuous", [figure(level) for level in levels], "accent"
            ),
            Series("static", [figure(level.static) if level.static else None for level in levels], "static"),
        ]

    first_tokens = [
        Series(
            name,
            [_p95(level.classes[name].ttft_s) if name in level.classes else None for level in levels],
            name,
        )
        for name in result.targets
    ]
    wanted = {
        "Output tokens a second, in total": against_static(lambda play: play.output_tokens_per_s),
        "Tokens a second in one reply, median": against_static(lambda play: play.reply_tokens_per_s),
        "Requests inside their targets, %": against_static(lambda play: 100 * play.goodput),
        "Seconds to the first token, p95": first_tokens,
    }
    numbers = [level.concurrency for level in levels]
    return [chart for title, series in wanted.items() if (chart := line_chart(title, numbers, series))]


def _facts(result: ReplayResult) -> dict[str, dict[str, str]]:
    workload, machine = result.workload, {}
    if result.machine:
        cpu, ram = result.machine.cpu, result.machine.ram
        cards = [
            card.name + (f", {format_bytes(card.total_bytes)}" if card.total_bytes else "")
            for card in result.machine.cards
        ]
        machine = {
            "CPU": cpu.name or MISSING,
            "cores": str(cpu.cores or MISSING),
            "RAM": format_bytes(ram.total_bytes) if ram.total_bytes else MISSING,
            "GPU": "; ".join(cards) or "none",
        }
    settings = {
        name.removesuffix("_bytes").replace("_", " "): format_bytes(int(value))
        if name.endswith("_bytes")
        else str(value)
        for name, value in result.settings.items()
    }
    replay = {
        "workload": ": ".join(filter(None, (workload.name, workload.description))),
        "arrivals": workload.arrivals
        + (f", {workload.rate_per_minute:.1f} a minute × level" if workload.rate_per_minute else ""),
        "seed": str(workload.seed),
        "lengths": f"{workload.scale:.0%} of those in the workload",
        "objective": result.profile,
        "noise": f"{result.noise:.0%}",
        "took": format_duration(result.elapsed_s),
    }
    return {
        "Machine": machine or {"hardware": "not reported"},
        "Model and settings": {
            "model": result.model,
            **({"server": result.url} if result.url else {}),
            **settings,
        },
        "Replay": replay,
    }


def _target_table(result: ReplayResult) -> tables.Table:
    units = {"first_token_s": "s", "pause_s": "s", "pace_tokens_per_s": "tokens/s", "done_s": "s"}
    rows = [
        [
            name,
            *(f"{value:g} {unit}" if (value := getattr(targets, key)) else "" for key, unit in units.items()),
        ]
        for name, targets in result.targets.items()
    ]
    return tables.Table("Targets", ["class", "first token", "longest pause", "mean pace", "done in"], rows)


def html_report(result: ReplayResult) -> str:
    source = files(__package__).joinpath("page.html.jinja").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(source).render(
        result=result,
        charts=_charts(result),
        summary=tables.summary_tables(result),
        legend=tables.LEGEND,
        plays=[
            (kind, play, tables.detail_tables(play), timeline(play.samples)) for kind, play in result.plays()
        ],
        facts=_facts(result),
        targets=_target_table(result),
    )
