"""`homeserve models`: list the models that are served, and others that would fit."""

import json
from dataclasses import asdict

import typer
from rich.text import Text

from homeserve.cli.estimate import daemon_status
from homeserve.cli.options import Flags, JsonFlag, takes
from homeserve.kinds.survey import plan_models
from homeserve.sizing.as_json import models_json
from homeserve.sizing.candidates import find_candidates
from homeserve.sizing.views import candidates_table, models_table
from homeserve.tui.roles import terminal_console
from homeserve.tui.top.header import STATES
from homeserve.values.text import inert

app = typer.Typer()


@app.command()
@takes("config", "port")
def models(flags: Flags, as_json: JsonFlag = False) -> None:
    """List the models in the config, and those on this box or in the catalog that `pull` could add."""
    loaded = flags.load()
    status = daemon_status(loaded)
    combined = plan_models(loaded.settings, released=status.held() if status else None, quick=True)
    running = {model.name: model for model in status.models} if status else {}
    others = list(find_candidates(combined))
    if as_json:
        states = {name: model.state for name, model in running.items()}
        body = {"version": 1, "fits": combined.fits, **models_json(combined), "states": states}
        print(json.dumps(body | {"others": [asdict(other) for other in others]}, indent=2))
        return
    console = terminal_console()
    now = {name: "failed" if model.failed else STATES[model.state][0] for name, model in running.items()}
    console.print(Text("In the config", "bold"), models_table(combined, now), sep="\n")
    problems = (f"{name}: {model.detail}" for name, model in running.items() if model.failed)
    for note in (*combined.sharing_notes, *problems):
        console.print(Text(inert(note), "warn"))
    console.print(Text("\nOthers", "bold"), candidates_table(others), sep="\n")
    console.print(
        Text.assemble(
            "\nAdd one with ", ("homeserve pull NAME", "accent"), ". A Hugging Face address will do too."
        )
    )
