"""`homeserve usage`: show who used how much, by day."""

import json
from dataclasses import asdict, dataclass
from datetime import date, datetime, time, timedelta
from typing import Annotated

import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

from homeserve.access import Key, KeyStore
from homeserve.cli.options import Flags, JsonFlag, takes
from homeserve.history.store import read_daily_use
from homeserve.history.summary import DailyUse
from homeserve.values.jobs import PERSON_SEPARATOR
from homeserve.values.text import counted, inert

app = typer.Typer()


@dataclass(frozen=True, slots=True)
class _Totals:
    requests: int
    rejected: int
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True, slots=True)
class _Person:
    name: str
    id: str
    total: _Totals
    days: dict[str, _Totals]


@app.command()
@takes("config")
def usage(
    flags: Flags,
    days: Annotated[
        int, typer.Option(metavar="N", min=1, max=3660, help="How many days, today included.")
    ] = 7,
    as_json: JsonFlag = False,
) -> None:
    """Show each person's and app's requests and tokens, by day. A front end's users are shown apart."""
    loaded = flags.load()
    first_day = date.today() - timedelta(days=days - 1)
    uses = read_daily_use(loaded.state_dir, datetime.combine(first_day, time()).timestamp())
    people = _by_person(uses, KeyStore(loaded.state_dir).read())
    kept = loaded.settings.history.requests
    complete = sum(use.requests for use in uses) < kept
    if as_json:
        report = {"since": str(first_day), "complete": complete, "people": list(map(asdict, people))}
        print(json.dumps(report, indent=2))
        return
    if people:
        Console().print(_table(people))
    else:
        print(f"There have been no requests since {first_day}.")
    if not complete:
        print(
            f"The history keeps only the last {counted(kept, 'request')}. Raise `history.requests` for more."
        )


def _by_person(uses: list[DailyUse], keys: list[Key]) -> list[_Person]:
    """Add up the use of each person's keys, heaviest user first. Each goes by their latest name."""
    person_ids = {key.owner_id: key.person_id for key in keys}
    grouped: dict[str, list[DailyUse]] = {}
    for use in sorted(uses, key=lambda use: use.last_seen_at):
        sender, separator, user = use.owner.partition(PERSON_SEPARATOR)
        grouped.setdefault(person_ids.get(sender, sender) + separator + user, []).append(use)
    people = []
    for person_id, theirs in grouped.items():
        days = {day: _sum([use for use in theirs if use.day == day]) for day in (use.day for use in theirs)}
        people.append(_Person(theirs[-1].label or theirs[-1].owner, person_id, _sum(theirs), days))
    return sorted(people, key=lambda person: -person.total.prompt_tokens - person.total.output_tokens)


def _sum(uses: list[DailyUse]) -> _Totals:
    return _Totals(
        requests=sum(use.requests for use in uses),
        rejected=sum(use.rejected for use in uses),
        prompt_tokens=sum(use.prompt_tokens for use in uses),
        output_tokens=sum(use.output_tokens for use in uses),
    )


def _table(people: list[_Person]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column("who", overflow="fold")
    table.add_column("day", no_wrap=True)
    for heading in ("requests", "refused", "tokens in", "tokens out"):
        table.add_column(heading, justify="right", no_wrap=True)
    for person in people:
        rows = person.days | ({"in all": person.total} if len(person.days) > 1 else {})
        for number, (day, totals) in enumerate(rows.items()):
            name = Text("" if number else inert(person.name))  # a front end's users choose their own names
            table.add_row(name, day, *(f"{figure:,}" for figure in asdict(totals).values()))
    return table
