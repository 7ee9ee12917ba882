"""`homeserve simulate`: draw static against continuous batching."""

import json
import string
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from homeserve.cli.options import JsonFlag
from homeserve.config.settings import MAX_SLOTS, Settings
from homeserve.scheduler.policy import Policy
from homeserve.scheduler.simulation import Schedule, simulate
from homeserve.values.errors import UsageError
from homeserve.values.text import counted

app = typer.Typer()

_MAX_REQUESTS, _MAX_TOKENS = 256, 100_000
_COLOURS = ("cyan", "magenta", "green", "yellow", "blue", "red")
_LABEL_WIDTH = len("  slot 64  ")


@app.command()
def main(
    lengths: Annotated[list[int], typer.Argument(metavar="LENGTH...", min=1, help="Each reply, in tokens.")],
    slots: Annotated[
        int, typer.Option(metavar="N", min=1, max=MAX_SLOTS, help="Requests generating at once.")
    ] = 4,
    as_json: JsonFlag = False,
) -> None:
    """Run the real scheduler on abstract steps, and draw static against continuous batching."""
    if len(lengths) > _MAX_REQUESTS or sum(lengths) > _MAX_TOKENS:
        raise UsageError(
            f"That is {len(lengths):,} requests of {sum(lengths):,} tokens in all; the most that can be "
            f"drawn is {_MAX_REQUESTS} and {_MAX_TOKENS:,}. Scale the lengths down."
        )
    static = simulate(lengths, slots, Policy.of(Settings(batching="static")))
    continuous = simulate(lengths, slots, Policy.of(Settings(batching="continuous")))
    schedules = {"static": static, "continuous": continuous}
    backlog_steps = sum(lengths) / slots

    if as_json:
        report = {
            name: {"steps": schedule.steps, "utilization": schedule.utilization, "schedule": schedule.slots}
            for name, schedule in schedules.items()
        }
        limit = {"steps": backlog_steps, "speedup": static.steps / backlog_steps}
        print(
            json.dumps({"slots": slots, "useful_slot_steps": sum(lengths), **report, "backlog_limit": limit})
        )
        return

    console = Console(highlight=False)
    work = counted(sum(lengths), "useful slot-step")
    console.print(f"{counted(len(lengths), 'request')} on {counted(slots, 'slot')}: {work}. · is idle.")
    for name, schedule in schedules.items():
        console.print(f"\n[bold]{name.title()}[/]: {schedule.steps:,} steps, {schedule.utilization:.1%} used")
        _draw(console, schedule)
    console.print(
        f"\n[bold]These requests alone[/]: {static.steps:,} steps against {continuous.steps:,}, "
        f"{static.steps / continuous.steps:.2f}×.\n"
        f"[bold]The limit, when a backlog keeps refilling the slots[/]: {backlog_steps:,.6g} steps, "
        f"{static.steps / backlog_steps:.2f}×.\n"
        "Neither predicts real speed: a fuller step takes longer, and prompts cost time too. "
        "`homeserve replay` measures this box."
    )


def _draw(console: Console, schedule: Schedule) -> None:
    stride = -(-schedule.steps // max(console.width - _LABEL_WIDTH, 10))
    for number, slot in enumerate(schedule.slots, start=1):
        line = Text(f"  slot {number}".ljust(_LABEL_WIDTH))
        for request in slot[::stride]:
            if request is None:
                line.append("·", "dim")
            else:
                line.append(string.ascii_uppercase[request % 26], _COLOURS[request % len(_COLOURS)])
        console.print(line)
    if stride > 1:
        console.print(f"  One column is {stride} steps.", style="dim")
