"""Measure homeserve beside llama-server and Ollama on the CPU and at a card's pace, and print the table.

Every run is kept in the results file, so the same command goes on where it stopped. Use a quiet machine.
"""

import argparse
import asyncio
import contextlib
import os
import shutil
import signal
import sys
from pathlib import Path

import platformdirs
import uvloop

from benchmarks.peers.build import build_llama_server, write_likeness
from benchmarks.peers.card import paced_card, write_card_model
from benchmarks.peers.comparison import BEST_DRAFTS, ENTRANTS, Comparison
from benchmarks.peers.results import Case, Results, Run, Setup
from benchmarks.peers.scenarios import CLIENTS
from benchmarks.peers.servers import Contender, Homeserve, LlamaServer, Ollama
from benchmarks.peers.stage import measure_estimator
from benchmarks.peers.table import render
from benchmarks.peers.writing import REPLY_TOKENS
from homeserve.hardware.host import count_cores
from homeserve.models.locate import fetch_model
from homeserve.models.progress import ProgressLines
from homeserve.models.remote import build_recipe
from homeserve.values.errors import HomeserveError
from tests.support.real_models import SMOLLM2_360M

SHAPE_TITLES = {"hybrid": "A hybrid shape", "window": "A sliding-window shape"}
CARD_TITLES = {
    "At a card's pace (paced, not a card's own)": ("card", "card_document"),
    "At a card's pace, with a prediction head (paced, not a card's own)": ("card_head",),
}
CARD_ROWS = tuple(name for names in CARD_TITLES.values() for name in names)
ROWS = (*ENTRANTS, "1b", *SHAPE_TITLES)
SERVERS = tuple(sorted({server for servers in ENTRANTS.values() for server in servers}))


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("expected 1 or more")
    return int(text)


def share(text: str) -> float:
    if not 0 < float(text) <= 1:
        raise argparse.ArgumentTypeError("expected more than 0 and at most 1")
    return float(text)


def program(text: str) -> Path:
    if not (found := shutil.which(os.path.expanduser(text))):  # noqa: PTH111 (Path would drop a "./")
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return Path(found).absolute()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=ROWS, default=ROWS, metavar="ROW", help=", ".join(ROWS))
    add("--servers", nargs="+", choices=SERVERS, default=SERVERS, metavar="NAME", help=", ".join(SERVERS))
    add(
        "--clients",
        nargs="+",
        type=int,
        choices=CLIENTS,
        default=CLIENTS,
        help="for throughput, 1b and card_head",
    )
    add("--runs", type=count, default=3, help="how many each server should have of each row (3)")
    add("--redo", action="store_true", help="first retire the earlier runs of the chosen rows and servers")
    add("--table", action="store_true", help="only print the table, of every row")
    add("--model", default="starter", help="a model as `homeserve serve` takes it (starter)")
    add("--writer", metavar="MODEL", help="for edits, structured and prose (SmolLM2-360M-Instruct)")
    add("--threads", type=count, default=count_cores(Path("/")), help="for every server (one a core)")
    add("--scale", type=share, default=1.0, metavar="SHARE", help="shorten the rows that can be, for a trial")
    add("--scale-1b", type=share, metavar="SHARE", help="the same for the 1B shape alone")
    add("--llama-server", type=program, metavar="PATH", help="use this build and compile nothing")
    add("--ollama", type=program, default=shutil.which("ollama"), metavar="PATH", help="(the one on PATH)")
    cache = platformdirs.user_cache_path("homeserve") / "peers"
    add("--cache", type=Path, default=cache, metavar="DIR", help="for the build and models (%(default)s)")
    add("--results", type=Path, metavar="FILE", help="(results.jsonl in the cache)")
    arguments = parser.parse_args()
    arguments.cache = arguments.cache.absolute()
    return arguments


def choose_contenders(arguments: argparse.Namespace, scenarios: set[str]) -> dict[str, Contender]:
    contenders: dict[str, Contender] = {
        "homeserve": Homeserve(),
        "homeserve-unlabelled": Homeserve(labels=False),
        "homeserve-throughput": Homeserve(profile="throughput"),
        "homeserve-off": Homeserve(speculation="off"),
        "homeserve-draft-model": Homeserve(speculation={"draft_model": "starter"}),
    }
    playing = {server for name in scenarios for server in ENTRANTS[name]} & set(arguments.servers)
    if any(server.startswith("llama-server") for server in playing):
        peer = arguments.llama_server or build_llama_server(arguments.cache, arguments.threads)
        contenders |= dict.fromkeys(("llama-server", BEST_DRAFTS), LlamaServer(peer))
        contenders["llama-server-b64"] = LlamaServer(peer, 64)
    if arguments.ollama:
        contenders["ollama"] = Ollama(arguments.ollama, arguments.cache / "ollama")
    elif "ollama" in playing:
        print("Ollama is not on PATH, so it gets no column. Name it with --ollama PATH.", file=sys.stderr)
    return {name: contender for name, contender in contenders.items() if name in playing}


def choose_models(arguments: argparse.Namespace) -> dict[Setup, tuple[Path, list[str]]]:
    """Each model, and the scenarios that it runs."""
    model, rows = fetch_model(arguments.model).absolute(), arguments.rows
    models: dict[Setup, tuple[Path, list[str]]] = {}

    def add(title: str, path: Path, names: list[str], scale: float | None = None) -> None:
        setup = Setup(model=title, threads=arguments.threads, scale=scale or arguments.scale)
        models.setdefault(setup, (path, []))[1].extend(names)

    if names := [name for name in ENTRANTS if name in rows and name not in (*REPLY_TOKENS, *CARD_ROWS)]:
        add(model.stem, model, names)
    if names := [name for name in REPLY_TOKENS if name in rows]:
        writer = (
            fetch_model(arguments.writer) if arguments.writer else build_recipe(SMOLLM2_360M, ProgressLines())
        )
        add(writer.stem, writer.absolute(), names)
    for title, paced in CARD_TITLES.items():
        if names := [name for name in paced if name in rows]:
            add(title, write_card_model(arguments.cache, model, head="card_head" in names), names, scale=1)
    for shape in (shape for shape in SHAPE_TITLES if shape in rows):
        title = f"{SHAPE_TITLES[shape]} of the starter's size, Q8_0"
        add(title, write_likeness(shape, arguments.cache, model), ["deep", "rooms"])
    if "1b" in rows:
        path = write_likeness("llama-3.2-1b", arguments.cache, model)
        add("Llama 3.2 1B's shape, Q8_0", path, ["throughput"], arguments.scale_1b)
    return models


async def measure(arguments: argparse.Namespace, results: Results) -> list[Run]:
    """Return the runs of the chosen rows, by any server."""
    models = choose_models(arguments)
    contenders = choose_contenders(arguments, {name for _, names in models.values() for name in names})

    def in_rows(case: Case) -> bool:
        name, _, clients = case.scenario.partition("-")
        on_model = case.setup in models and name in models[case.setup][1]
        return on_model and (not clients or int(clients) in arguments.clients)

    if arguments.redo:
        results.retire(lambda case: in_rows(case) and case.server in contenders)
    if task := asyncio.current_task():  # a stop must end the servers too, as Ctrl-C does
        for stop in (signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(stop, task.cancel)
    for setup, (model, names) in models.items():
        estimator = await measure_estimator(model)
        with (
            paced_card(head="card_head" in names)
            if names[0] in CARD_ROWS
            else contextlib.nullcontext() as card
        ):
            comparison = Comparison(setup, model, estimator, contenders, results, card)
            await comparison.measure(names, arguments.clients, arguments.runs)
    return [run for run in results.runs if in_rows(run.case)]


def main() -> None:
    arguments = parse_arguments()
    try:
        results = Results(arguments.results or arguments.cache / "results.jsonl")
        runs = results.runs if arguments.table else uvloop.run(measure(arguments, results))
    except (HomeserveError, OSError) as error:
        sys.exit(f"\n{error}")
    except (KeyboardInterrupt, asyncio.CancelledError):
        sys.exit("\nStopped. The finished runs are kept; run it again, without --redo, to go on.")
    print(render(runs) or f"There are no runs in {results.path}.")


if __name__ == "__main__":
    main()
